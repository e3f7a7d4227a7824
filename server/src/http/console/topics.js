// The list of topics, and one topic.

import { get, link, path } from "./api.js";
import { rateChart } from "./chart.js";
import { factsCard, heading, pair, tag, tiles } from "./dom.js";
import * as format from "./format.js";
import { LAG_COLUMNS } from "./groups.js";
import { publishToTopic, topicBrowser } from "./messages.js";
import { figure, listingPage, table, text } from "./table.js";

const SIZE_AND_RATE = [figure("Size", "size_bytes", format.bytes), figure("In", "produce_rate", format.rate)];
const COLUMNS = [
  text("Name", (row) => [row.damaged_partitions > 0 && tag("damaged", "danger"), link("topics", row.name)], "name"),
  figure("Partitions", "partitions"),
  figure("Records", "records"),
  ...SIZE_AND_RATE,
];
const PARTITION_COLUMNS = [
  text("Partition", (row) => [`${row.partition} `, row.end == null && tag("damaged", "danger")]),
  figure("Start", "start"),
  figure("End", "end"),
  ...SIZE_AND_RATE,
];
/** These are shown even when they are at their defaults. */
const MAIN_CONFIGS = ["cleanup.policy", "compression.type", "max.message.bytes", "retention.bytes", "retention.ms"];

export const topics = () => listingPage("Topics", "/topics", COLUMNS, "No topics yet. Producing to one creates it.");

export function topic(name) {
  const [summary, rates, configs] = [tiles(), rateChart({ In: "produce_rate" }), factsCard("Configs")];
  const readers = table("Groups", [text("Group", (row) => link("groups", row.name)), ...LAG_COLUMNS], "No group reads it.");
  const [partitions, records] = [table("Partitions", PARTITION_COLUMNS), topicBrowser(name)];

  async function refresh() {
    const asked = [get(path`/topics/${name}`), get("/history", { topic: name }), get("/lag", { glob: name })];
    const [found, history, lags] = await Promise.all(asked);
    summary.show(
      ["Records", format.count(found.records)],
      ["Size", format.bytes(found.size_bytes)],
      ["Partitions", format.count(found.partitions)],
      ["Messages in", format.rate(found.produce_rate), "over 30 seconds"],
    );
    rates.show(history);
    const notable = found.configs.filter((config) => config.source !== "default" || MAIN_CONFIGS.includes(config.name));
    configs.show(notable.map((config) => [config.name, config.value]));
    readers.show(lags.filter((row) => row.kind === "group" && row.source === name));
    partitions.show(found.by_partition);
  }
  const top = heading(name, "Topic", publishToTopic(name, records.follow));
  return { title: name, content: [top, summary, pair(rates, configs), readers, records, partitions], refresh, reload: records.load };
}
