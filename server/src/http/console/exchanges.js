// The list of exchanges, and one exchange with its bindings.

import { get, link, path } from "./api.js";
import { factsCard, heading, pair, tag } from "./dom.js";
import * as format from "./format.js";
import { publishToExchange } from "./messages.js";
import { listing, listingPage, text } from "./table.js";

const exchangeLink = (vhost, name) => link("exchanges", vhost, name || "amq.default");

/** What sets a queue or an exchange apart from a plain durable one. */
export function features({ durable, auto_delete, exclusive, internal, policy }) {
  const flags = { transient: !durable && !exclusive, "auto-delete": auto_delete, exclusive, internal, policy };
  return Object.keys(flags).filter((name) => flags[name]).map((name) => tag(name));
}

const inline = (table) => format.fields(table).map(([name, value]) => `${name}=${value}`).join(", ");

const ENDS = {
  source: [text("From", (row) => exchangeLink(row.vhost, row.source), "source")],
  destination: [
    text("To", (row) => link(`${row.destination_type}s`, row.vhost, row.destination), "destination"),
    text("Kind", (row) => tag(row.destination_type)),
  ],
};
const ARGUMENTS = text("Arguments", (row) => inline(row.arguments));

/** `end` is the one to show: the other is the page's subject. */
export function bindings(title, target, end) {
  const columns = [...ENDS[end], text("Routing key", (row) => row.routing_key, "routing_key"), ARGUMENTS];
  return listing(title, target, columns, "There are none.", false);
}

const COLUMNS = [
  text("Exchange", (row) => exchangeLink(row.vhost, row.name), "name"),
  text("Virtual host", (row) => row.vhost, "vhost"),
  text("Type", (row) => [tag(row.type), features(row)], "type"),
  ARGUMENTS,
];

export const exchanges = () => listingPage("Exchanges", "/exchanges", COLUMNS, "There are none that you may see.");

export function exchange(vhost, name) {
  const [target, settings] = [path`/exchanges/${vhost}/${name}`, factsCard("Settings")];
  const outgoing = bindings("Bindings", `${target}/bindings/source`, "destination");
  const incoming = bindings("Bindings from other exchanges", `${target}/bindings/destination`, "source");

  async function refresh() {
    const [found] = await Promise.all([get(target), outgoing.refresh(), incoming.refresh()]);
    const { type, durable, auto_delete, internal, policy } = found;
    const tables = [{ type, durable, auto_delete, internal }, found.arguments];
    settings.show([["policy", policy], ...tables.flatMap((table) => format.fields(table))]);
  }
  const top = heading(name, `Exchange  ·  virtual host ${vhost}`, publishToExchange(vhost, name));
  return { title: name, content: [top, outgoing, pair(incoming, settings)], refresh };
}
