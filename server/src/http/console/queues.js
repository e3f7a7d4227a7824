// The list of queues, and one queue with what can be done to it.

import { get, link, path, send } from "./api.js";
import { lagChart, rateChart } from "./chart.js";
import { ask, field } from "./dialog.js";
import { button, factsCard, fill, h, heading, pair, tag, tiles } from "./dom.js";
import { bindings, features } from "./exchanges.js";
import * as format from "./format.js";
import { publishToExchange, queueBrowser } from "./messages.js";
import { figure, listingPage, number, text } from "./table.js";

const SENT_BACK_MAX = 100_000;
/** Why a message that was to be sent back stayed where it is. */
const REASONS = {
  not_dead: "not dead letters",
  queue_gone: "from a queue that is gone",
  refused: "refused by a queue that is full or damaged",
  forbidden: "from a queue that you may not write to",
};

const isStream = (queue) => queue.type === "stream";
const recovery = (queue) => (isStream(queue) ? "–" : format.recovery(queue.messages, queue.recovery_seconds));
const address = (queue) => (isStream(queue) ? link("topics", queue.name) : link("queues", queue.vhost, queue.name));

const NAME = text("Queue", (row) => [row.state !== "running" && tag(row.state, "danger"), address(row)], "name");
const CONSUMERS = figure("Consumers", "consumers");
const RECOVERY = number("Time to recover", recovery);

export const BRIEF_COLUMNS = [NAME, CONSUMERS, figure("Messages", "messages"), RECOVERY];

const COLUMNS = [
  NAME,
  text("Virtual host", (row) => row.vhost, "vhost"),
  text("Type", (row) => [tag(row.type), features(row)], "type"),
  CONSUMERS,
  figure("Ready", "messages_ready"),
  figure("Unacked", "messages_unacknowledged"),
  figure("In", "message_stats.publish_details.rate", format.rate),
  figure("Out", "message_stats.ack_details.rate", format.rate),
  RECOVERY,
];

export const queues = () => listingPage("Queues", "/queues", COLUMNS, "No queues yet. AMQP clients declare their own.");

function purge(target, { name, messages_ready }) {
  const warning = `Every ready message is deleted for good: ${format.count(messages_ready)} just now.`;
  const act = () => send("DELETE", `${target}/contents`).then(() => `Purged ${name}.`);
  const content = h("p", {}, `${warning} Those that consumers hold are kept.`);
  ask({ title: `Purge ${name}?`, verb: "Purge", tone: "danger", content, act });
}

function sendBack(target, { messages_ready }) {
  const value = Math.max(1, Math.min(messages_ready, SENT_BACK_MAX));
  const content = [
    h("p", {}, "Each dead letter goes to the end of the queue that it last died in. Any that cannot go stay here."),
    field("How many, from the front", "count", { type: "number", min: 1, max: SENT_BACK_MAX, required: true, value }),
  ];
  async function act({ count }) {
    const outcome = await send("POST", `${target}/send-back`, { count: +count });
    const stayed = Object.keys(REASONS).filter((reason) => outcome[reason] > 0);
    const reasons = stayed.map((reason) => `${format.count(outcome[reason])} ${REASONS[reason]}`).join("; ");
    return `Sent back ${format.counted(outcome.sent, "message")}.${reasons && ` Still here: ${reasons}.`}`;
  }
  ask({ title: "Send dead letters back", verb: "Send back", content, act });
}

export function queue(vhost, name) {
  const target = path`/queues/${vhost}/${name}`;
  const [subtitle, summary, charts] = [h("span"), tiles(), [lagChart("Depth", "Messages"), rateChart()]];
  const [messages, settings] = [queueBrowser(vhost, name), factsCard("Settings")];
  const sources = bindings("Bindings", `${target}/bindings`, "source");
  let found = { name, messages_ready: 0 };

  async function refresh() {
    const [latest, history] = await Promise.all([get(target), get("/history", { vhost, queue: name }), sources.refresh()]);
    found = latest;
    fill(subtitle, `Queue  ·  ${found.type}  ·  virtual host ${vhost}`);
    summary.show(
      ["Ready", format.count(found.messages_ready), `${format.bytes(found.message_bytes)} in all`],
      ["Unacknowledged", format.count(found.messages_unacknowledged), format.counted(found.consumers, "consumer")],
      ["Time to recover", recovery(found), "at these rates"],
      ["Messages in", format.rate(found.message_stats.publish_details.rate), "over 30 seconds"],
      ["Messages out", format.rate(found.message_stats.ack_details.rate), "over 30 seconds"],
    );
    charts.forEach((chart) => chart.show(history));
    const { state, durable, auto_delete, exclusive, policy } = found;
    const tables = [{ state, durable, auto_delete, exclusive }, found.arguments, found.effective_policy_definition];
    settings.show([["policy", policy], ...tables.flatMap((table) => format.fields(table))]);
  }
  const actions = [
    button("Purge", () => purge(target, found), "danger"),
    button("Send dead letters back", () => sendBack(target, found)),
    publishToExchange(vhost, "amq.default", name),
  ];
  const content = [heading(name, subtitle, actions), summary, pair(charts), messages, pair(sources, settings)];
  return { title: name, content, refresh, reload: messages.load };
}
