// Tables, a page at a time. A column has a `title`, a `cell` made from a row, and perhaps the field to `sort` by.

import { get } from "./api.js";
import { button, card, fill, h } from "./dom.js";
import * as format from "./format.js";

const PAGE_SIZE = 50;
const TYPING_MS = 200;

export const text = (title, cell, sort) => ({ title, cell, sort });
export const number = (title, cell, sort) => ({ title, cell, sort, kind: "number" });

/** A column of one field, which may be inside another, as in `a.b`. */
export function figure(title, field, write = format.count) {
  return number(title, (row) => write(field.split(".").reduce((inner, name) => inner?.[name], row)), field);
}

/** The table itself, and the buttons that turn its pages. */
function grid(columns, turn, headerOf = (column) => column.title) {
  const headers = columns.map((column) => h("th", { class: column.kind }, headerOf(column)));
  const [body, range, empty] = [h("tbody"), h("span", { class: "muted" }), h("p", { class: "empty", hidden: true })];
  const [back, next] = [button("Previous", () => turn(-1)), button("Next", () => turn(1))];
  const rows = h("div", { class: "scroll", hidden: true }, h("table", {}, h("thead", {}, h("tr", {}, headers)), body));
  back.hidden = next.hidden = true;

  function show(items, page, total, nothing) {
    const first = (page - 1) * PAGE_SIZE;
    fill(body, items.map((row) => h("tr", {}, columns.map(({ kind, cell }) => h("td", { class: kind }, cell(row))))));
    range.textContent = `${format.count(first + 1)}–${format.count(first + items.length)} of ${format.count(total)}`;
    [back.disabled, next.disabled] = [page === 1, first + items.length >= total];
    back.hidden = next.hidden = range.hidden = total <= PAGE_SIZE;
    [rows.hidden, empty.hidden, empty.textContent] = [total === 0, total > 0, nothing];
  }
  return { headers, pager: [range, back, next], content: [rows, empty], show };
}

/** For rows that come with something else. */
export function table(title, columns, nothing) {
  let [all, page] = [[], 1];
  const show = (rows, step = 0) => {
    [all, page] = [rows, Math.max(1, Math.min(page + step, Math.ceil(rows.length / PAGE_SIZE)))];
    parts.show(all.slice((page - 1) * PAGE_SIZE, page * PAGE_SIZE), page, all.length, nothing);
  };
  const parts = grid(columns, (step) => show(all, step));
  return Object.assign(card(title, parts.pager, parts.content), { show });
}

/**
 * For a list that the broker filters, sorts and pages. If it is the page's whole subject, its state is kept in the
 * address, so that it can be come back to.
 */
export function listing(title, target, columns, nothing, isSubject = true) {
  const saved = new URLSearchParams(isSubject ? location.search : "");
  const view = { page: 1, name: "", sort: "", sort_reverse: false, ...Object.fromEntries(saved) };
  let [turns, typing] = [0, null];

  function change(changes) {
    Object.assign(view, { page: 1 }, changes);
    if (isSubject && element.isConnected) history.replaceState(null, "", `?${new URLSearchParams(view)}`);
    element.dispatchEvent(new Event("refresh", { bubbles: true }));
  }
  const isReversed = () => String(view.sort_reverse) === "true";
  const sortBy = ({ sort, kind }) => change({ sort, sort_reverse: view.sort === sort ? !isReversed() : !!kind });
  const headerOf = (column) => (column.sort ? button(column.title, () => sortBy(column)) : column.title);
  const parts = grid(columns, (step) => change({ page: +view.page + step }), headerOf);
  const input = () => {
    clearTimeout(typing);
    typing = setTimeout(() => change({ name: filter.value }), TYPING_MS);
  };
  const filter = h("input", { type: "search", placeholder: "Filter", "aria-label": "Filter", value: view.name, input });

  async function refresh() {
    const turn = ++turns;
    const ask = () => get(target, { ...view, page_size: PAGE_SIZE, pagination: true });
    const found = await ask().catch((error) => {
      // The list has shrunk, and that page is gone.
      if (error.status !== 400 || view.page === 1 || turn !== turns) throw error;
      view.page = 1;
      return ask();
    });
    if (turn !== turns) return;
    parts.show(found.items, found.page, found.filtered_count, view.name ? "Nothing matches the filter." : nothing);
    const direction = isReversed() ? "descending" : "ascending";
    columns.forEach(({ sort }, index) => (parts.headers[index].ariaSort = sort === view.sort ? direction : null));
  }
  const element = Object.assign(card(title, [parts.pager, filter], parts.content), { refresh });
  return element;
}

/** A page that is one listing. */
export function listingPage(title, ...details) {
  const list = listing(title, ...details);
  return { title, content: [list], refresh: list.refresh };
}
