// Paths, and requests to the broker.

import { h } from "./dom.js";

/** A browser resolves these away, even when they are quoted, and the path would then name something else. */
const isUnreachable = (name) => ["", ".", ".."].includes(name);

/** A template tag that quotes each name as one segment. */
export function path(pieces, ...names) {
  if (names.some(isUnreachable)) throw new Error("A browser cannot ask for that name. Use the command line.");
  return String.raw(pieces, ...names.map(encodeURIComponent));
}

/** A link to the page of a topic, group, queue or exchange. */
export function link(kind, ...names) {
  const text = names.at(-1);
  if (names.some(isUnreachable)) return text;
  return h("a", { href: `/${kind}/${names.map(encodeURIComponent).join("/")}`, title: text }, text);
}

export async function send(method, target, body) {
  // The origin has no user and password in it, which the page's own address may, and which `fetch` refuses.
  const request = { method, body: JSON.stringify(body), headers: { "Content-Type": "application/json" } };
  const response = await fetch(`${location.origin}/api${target}`, request).catch(() => {
    throw new Error("The broker does not answer.");
  });
  if (response.ok) return response.status === 204 ? null : response.json();
  const problem = await response.json().catch(() => ({ reason: response.statusText }));
  throw Object.assign(new Error(problem.reason), { status: response.status });
}

/** Parameters without a value are left out. */
export function get(target, parameters = {}) {
  const given = Object.entries(parameters).filter(([, value]) => value != null);
  return send("GET", `${target}?${new URLSearchParams(given)}`);
}
