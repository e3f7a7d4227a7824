// Looking at messages, and publishing one. What is shown stays as it is until it is asked for again.

import { get, path, send } from "./api.js";
import { ask, field } from "./dialog.js";
import { button, card, facts, h, muted } from "./dom.js";
import * as format from "./format.js";

const COUNT = 20;
const PREVIEW_LENGTH = 200;
const SHOWN_BYTES_MAX = 16384;

function entry(place, key, { timestamp, payload, payload_bytes }, details) {
  const body = payload == null ? null : format.value(payload);
  const summary = [
    muted(place),
    muted(format.moment(timestamp)),
    key == null ? muted("no key") : h("code", {}, format.value(key).slice(0, PREVIEW_LENGTH)),
    body == null ? muted("no value") : h("code", {}, body.slice(0, PREVIEW_LENGTH)),
    h("span", { class: "number muted" }, format.bytes(payload_bytes)),
  ];
  const notes = [
    ["Encoding", payload?.base64 && "Not UTF-8, so shown in hexadecimal"],
    ["Shown", payload_bytes > SHOWN_BYTES_MAX ? `The first ${format.bytes(SHOWN_BYTES_MAX)}` : null],
  ];
  return h("details", {}, h("summary", {}, summary), body && h("pre", {}, body), facts([...notes, ...details]));
}

/** `look` gets the messages. Only the latest look is shown. */
function browser(title, tools, nothing, look) {
  const list = h("div");
  let turns = 0;
  async function load(...where) {
    const [turn, note] = [++turns, (text) => [h("p", { class: "empty" }, text)]];
    const entries = await look(...where).catch((error) => note(error.message));
    if (turn === turns) list.replaceChildren(...(entries.length > 0 ? entries : note(nothing)));
  }
  load();
  return Object.assign(card(title, tools, list), { load });
}

export function topicBrowser(topic) {
  let found = { offset: 0, next: 0 };
  const input = (change, value) => h("input", { type: "number", min: 0, value, change });
  const partition = input(() => element.load(), 0);
  const offset = input(() => element.load(offset.value || null));
  const older = button("Older", () => element.load(Math.max(0, found.offset - COUNT)));
  const newer = button("Newer", () => element.load(found.next));
  const labels = [h("label", {}, "Partition", partition), h("label", {}, "Offset", offset)];
  const tools = [labels, older, newer, button("Latest", () => element.load())];
  const element = browser("Records", tools, "No records here.", async (from) => {
    found = await get(path`/topics/${topic}/records`, { partition: partition.value || 0, offset: from, count: COUNT });
    [offset.value, older.disabled, newer.disabled] = [found.offset, found.offset <= found.start, found.next >= found.end];
    return found.records.map((record) => {
      const headers = record.headers.map((header) => header.map(format.value));
      const key = record.key == null ? null : format.value(record.key);
      return entry(String(record.offset), record.key, record, [["Key", key], ...headers]);
    });
  });
  const follow = (number) => (partition.value = number);
  return Object.assign(element, { follow });
}

export function queueBrowser(vhost, queue) {
  let [next, seen] = [null, 0];
  const more = button("Next", () => element.load(next));
  const tools = [button("From the front", () => element.load()), more];
  const element = browser("Ready messages", tools, "No message is ready.", async (from) => {
    const found = await get(path`/queues/${vhost}/${queue}/messages`, { from, count: COUNT });
    [next, seen, more.disabled] = [found.next, from ? seen : 0, found.next == null];
    return found.messages.map((message) => {
      const { headers, ...properties } = message.properties;
      const route = [["Exchange", format.value(message.exchange) || "(default)"], ["Routing key", format.value(message.routing_key)]];
      return entry(`#${++seen}`, message.routing_key, message, [route, format.fields(properties), format.fields(headers)].flat());
    });
  });
  return element;
}

function parseHeaders(text) {
  const split = (line) => {
    const [, name, value] = line.match(/^([^=]+)=(.*)$/s) ?? [];
    if (name == null) throw new Error(`A header is NAME=VALUE, and this is not: ${line}`);
    return [name, value];
  };
  return Object.fromEntries(text.split(/\r?\n/).filter((line) => line.trim()).map(split));
}

function publishButton(title, fields, publish) {
  const content = () => [
    fields(),
    field("Body", "payload", { rows: 6 }),
    field("Headers", "headers", { rows: 2, placeholder: "NAME=VALUE, one on each line" }),
  ];
  const act = (values) => publish({ ...values, headers: parseHeaders(values.headers) });
  return button("Publish", () => ask({ title, verb: "Publish", content: content(), act }), "primary");
}

/** `follow` is told which partition took the record. */
export function publishToTopic(topic, follow) {
  const fields = () => [
    field("Key", "key", { placeholder: "None" }),
    field("Partition", "partition", { type: "number", min: 0, placeholder: "By the key, or else 0" }),
  ];
  return publishButton(`Publish to ${topic}`, fields, async ({ key, ...record }) => {
    const { partition, offset } = await send("POST", path`/topics/${topic}/records`, { ...record, key: key || null });
    follow(partition);
    return `Written to partition ${partition} at offset ${offset}.`;
  });
}

/** With a queue, the exchange is the default one and the routing key is the queue's name. */
export function publishToExchange(vhost, exchange, queue) {
  const fields = () => queue == null && field("Routing key", "routing_key");
  return publishButton(`Publish to ${queue ?? exchange}`, fields, async ({ headers, ...message }) => {
    const body = { routing_key: queue, ...message, properties: { delivery_mode: 2, headers } };
    const { routed } = await send("POST", path`/exchanges/${vhost}/${exchange}/publish`, body);
    return routed ? "Published." : "No queue took the message, so it was dropped.";
  });
}
