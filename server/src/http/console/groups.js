// The list of consumer groups, and one group.

import { get, link, path } from "./api.js";
import { lagChart, rateChart } from "./chart.js";
import { fill, h, heading, muted, pair, tag, tiles } from "./dom.js";
import * as format from "./format.js";
import { figure, listingPage, number, table, text } from "./table.js";

const NAME = text("Group", (row) => link("groups", row.name), "name");
const LAG = figure("Lag", "lag");
const RATES = [figure("In", "produce_rate", format.rate), figure("Out", "consume_rate", format.rate)];
const RECOVERY = number("Time to recover", (row) => format.recovery(row.lag, row.recovery_seconds));

export const BRIEF_COLUMNS = [NAME, figure("Members", "consumers"), LAG, RECOVERY];
export const LAG_COLUMNS = [LAG, figure("Oldest unread", "oldest_seconds", format.duration), ...RATES, RECOVERY];

const COLUMNS = [
  NAME,
  text("State", (row) => tag(row.state, ["Stable", "Empty"].includes(row.state) ? "muted" : "warning"), "state"),
  text("Topics", (row) => row.topics.slice(0, 20).map((name, index) => [index > 0 && ", ", link("topics", name)])),
  figure("Members", "consumers"),
  LAG,
  ...RATES,
  RECOVERY,
];
const PARTITION_COLUMNS = [
  text("Topic", (row) => link("topics", row.topic)),
  figure("Partition", "partition"),
  text("Member", (row) => row.client ?? muted("none")),
  figure("Committed", "committed"),
  figure("End", "end"),
  ...LAG_COLUMNS,
];
const MEMBER_COLUMNS = [
  text("Client", (row) => row.client),
  text("Host", (row) => row.host),
  text("Member id", (row) => row.id),
  text("Instance", (row) => row.instance ?? "–"),
  figure("Partitions", "partitions"),
];

export const groups = () => listingPage("Groups", "/groups", COLUMNS, "No consumer group has joined or committed yet.");

export function group(name) {
  const [subtitle, summary, charts] = [h("span"), tiles(), [lagChart("Lag", "Records"), rateChart()]];
  const partitions = table("Partitions", PARTITION_COLUMNS, "It holds no partition, and has no commit.");
  const members = table("Members", MEMBER_COLUMNS, "No consumer is in the group now.");

  async function refresh() {
    const [found, history] = await Promise.all([get(path`/groups/${name}`), get("/history", { group: name })]);
    const ages = found.by_topic.map((row) => row.oldest_seconds).filter((age) => age != null);
    fill(subtitle, ["Group", found.state, `${found.protocol} protocol`, found.assignor].filter(Boolean).join("  ·  "));
    summary.show(
      ["Lag", format.count(found.lag), "records"],
      ["Time to recover", format.recovery(found.lag, found.recovery_seconds), "at these rates"],
      ["Oldest unread", format.duration(ages.length > 0 ? Math.max(...ages) : null)],
      ["Messages in", format.rate(found.produce_rate), "over 30 seconds"],
      ["Messages out", format.rate(found.consume_rate), "over 30 seconds"],
    );
    charts.forEach((chart) => chart.show(history));
    const clients = new Map(found.members.map((member) => [member.id, member.client]));
    const rowsOf = ({ source, by_partition }) =>
      by_partition.map((row) => ({ ...row, topic: source, client: clients.get(row.member) }));
    partitions.show(found.by_topic.flatMap(rowsOf));
    members.show(found.members);
  }
  return { title: name, content: [heading(name, subtitle), summary, pair(charts), partitions, members], refresh };
}
