// The front page: the whole broker, and who is furthest behind.

import { get } from "./api.js";
import { commitChart, lagChart, networkChart, rateChart } from "./chart.js";
import { fill, h, heading, pair, tiles } from "./dom.js";
import * as format from "./format.js";
import * as groups from "./groups.js";
import * as queues from "./queues.js";
import { table } from "./table.js";

function about({ product_version, shards, io, listeners }) {
  const address = ({ protocol, ip_address, port, tls }) =>
    `${protocol} ${ip_address.includes(":") ? `[${ip_address}]` : ip_address}:${port}${tls ? " (TLS)" : ""}`;
  const engine = shards && `${format.counted(shards, "shard")} on ${io}`;
  return [`Version ${product_version}`, engine, ...listeners.map(address)].filter(Boolean).join("  ·  ");
}

function figures({ object_totals: totals, disk, memory }, latest = {}) {
  const free = disk.full ? h("span", { class: "danger" }, "full: publishing is stopped") : `${format.bytes(disk.free_bytes)} free`;
  return [
    ["Messages in", format.rate(latest.produce_rate), `${format.counted(totals.topics, "topic")}, ${format.counted(totals.queues, "queue")}`],
    ["Messages out", format.rate(latest.consume_rate), format.counted(totals.consumers, "consumer")],
    ["Backlog", format.short(latest.lag), "in groups and queues"],
    ["Connections", format.count(totals.connections), "Kafka and AMQP"],
    ["Disk", format.bytes(disk.used_bytes), free],
    ["Memory", format.bytes(memory.resident_bytes), `budget ${format.bytes(memory.limit_bytes)}`],
  ];
}

export function overview() {
  const [subtitle, summary] = [h("span"), tiles()];
  const charts = [rateChart(), networkChart(), lagChart("Backlog", "Messages"), commitChart()];
  const whole = [summary, pair(charts.slice(0, 2)), pair(charts.slice(2))];
  const behind = table("Groups furthest behind", groups.BRIEF_COLUMNS, "There are no groups.");
  const deepest = table("Deepest queues", queues.BRIEF_COLUMNS, "There are no queues.");
  const top = async (target, sort) => (await get(target, { sort, sort_reverse: true, page: 1, page_size: 5 })).items;

  // A user who may not see the whole broker still gets their own groups and queues.
  async function showWhole() {
    const [broker, history] = await Promise.all([
      get("/overview"),
      get("/history").catch((error) => (error.status === 403 ? null : Promise.reject(error))),
    ]);
    fill(subtitle, about(broker));
    whole.forEach((part) => (part.hidden = history == null));
    if (history == null) return;
    summary.show(...figures(broker, history.at(-1)));
    charts.forEach((chart) => chart.show(history));
  }
  const refresh = () =>
    Promise.all([showWhole(), top("/groups", "lag").then(behind.show), top("/queues", "messages").then(deepest.show)]);
  return { title: "Overview", content: [heading("Overview", subtitle), whole, pair(behind, deepest)], refresh };
}
