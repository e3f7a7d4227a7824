// Picks the page for the address, and keeps it up to date.
//
// A page has a `title`, its `content`, a `refresh` that is called over and over, and perhaps a `reload` for what
// should change only once the user has changed something.

import { connections } from "./connections.js";
import { exchange, exchanges } from "./exchanges.js";
import { group, groups } from "./groups.js";
import { overview } from "./overview.js";
import { queue, queues } from "./queues.js";
import { topic, topics } from "./topics.js";

/** By the first segment of the path: the list, and the page of one of them. */
const PAGES = {
  "": [overview],
  topics: [topics, topic],
  groups: [groups, group],
  queues: [queues, queue],
  exchanges: [exchanges, exchange],
  connections: [connections],
};
const PERIOD_MS = 2000;
const PERIOD_MS_MAX = 30_000;
/** The console rests this many times as long as the broker took, so that watching a busy one adds little. */
const REST_FACTOR = 10;

const [main, trouble] = [document.querySelector("main"), document.getElementById("trouble")];
let [page, timer, turns] = [null, null, 0];

function report(error) {
  Object.assign(trouble, { hidden: !error, textContent: error?.message ?? "" });
  main.classList.toggle("stale", !!error);
}

async function refresh() {
  clearTimeout(timer);
  const [turn, started] = [++turns, performance.now()];
  if (document.hidden) return;
  const failure = await page.refresh().then(() => null, (error) => error);
  if (turn !== turns) return;
  report(failure);
  main.ariaBusy = "false";
  timer = setTimeout(refresh, Math.min(PERIOD_MS_MAX, Math.max(PERIOD_MS, REST_FACTOR * (performance.now() - started))));
}

function open() {
  const [section, ...names] = location.pathname.slice(1).split("/");
  try {
    page = PAGES[section][Math.min(names.length, 1)](...names.map(decodeURIComponent));
  } catch (error) {
    page = { title: "Not found", content: [], refresh: () => Promise.reject(error) };
  }
  document.title = `${page.title} · Millrun`;
  document.querySelector("dialog")?.close();
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.pathname === `/${section}` ? "page" : null;
  main.replaceChildren(...page.content.flat());
  main.ariaBusy = "true";
  report(null);
  refresh();
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a");
  if (!link || event.button !== 0 || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  history.pushState(null, "", link.href);
  scrollTo(0, 0);
  open();
});
document.addEventListener("changed", () => {
  page.reload?.();
  refresh();
});
document.addEventListener("refresh", refresh);
document.addEventListener("visibilitychange", refresh);
addEventListener("popstate", open);
open();
