// Builds elements. A string only ever becomes a text node, so nothing that a client sent can become markup.

/** Attributes that are false or missing are left out, and those that are functions are listeners. */
export function h(tag, attributes = {}, ...children) {
  const isDrawn = tag === "svg" || tag === "path";
  const element = document.createElementNS(`http://www.w3.org/${isDrawn ? "2000/svg" : "1999/xhtml"}`, tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child !== false && child != null));
  return element;
}

/** Gives `parent` these children, and leaves alone what has not changed, so a selection or a click survives. */
export function fill(parent, ...children) {
  const fresh = [...h("div", {}, children).childNodes];
  if (fresh.length !== parent.childNodes.length) return parent.replaceChildren(...fresh);
  [...parent.childNodes].forEach((old, index) => {
    const node = fresh[index];
    if (old.cloneNode().isEqualNode(node.cloneNode())) fill(old, [...node.childNodes]);
    else old.replaceWith(node);
  });
}

export const muted = (text) => h("span", { class: "muted" }, text);
export const tag = (text, tone = "muted") => h("span", { class: `tag ${tone}` }, text);
export const button = (text, click, tone) => h("button", { type: "button", class: tone, click }, text);
export const pair = (...parts) => h("div", { class: "pair" }, parts);

export function heading(title, subtitle, ...actions) {
  return h("div", { class: "heading" }, h("div", {}, h("h1", {}, title), h("p", { class: "muted" }, subtitle)), actions);
}

export function card(title, tools, ...content) {
  return h("section", { "aria-label": title }, h("div", { class: "bar" }, h("h2", {}, title), tools), content);
}

/** Each is a label, a figure and perhaps a note. */
export function tiles() {
  const element = h("dl", { class: "tiles" });
  const tile = ([label, figure, note]) =>
    h("div", { class: "tile" }, h("dt", {}, label), h("dd", {}, figure, h("small", {}, note ?? "\u00a0")));
  return Object.assign(element, { show: (...all) => fill(element, all.map(tile)) });
}

/** Names and values. Those without a value are left out. */
export function facts(entries) {
  const known = entries.filter(([, value]) => value != null);
  return h("dl", { class: "facts" }, known.map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]));
}

export function factsCard(title) {
  const body = h("div");
  return Object.assign(card(title, null, body), { show: (entries) => fill(body, facts(entries)) });
}
