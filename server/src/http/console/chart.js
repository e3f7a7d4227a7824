// Line charts of `/api/history`. The legend has the latest figures, or those under the pointer.

import { card, fill, h } from "./dom.js";
import * as format from "./format.js";

const SPAN_MS_MIN = 60_000;

/** A round number at or above `most`, whose half is round too. */
function ceiling(most, base) {
  const unit = base ** Math.floor(Math.log(most) / Math.log(base));
  const decade = unit * 10 ** Math.floor(Math.log10(most / unit));
  const top = [1, 2, 3, 4, 6, 8, 10].map((step) => step * decade).find((round) => round >= most) ?? most;
  return top >= 1000 * unit ? base * unit : top;
}

/** `series` maps labels to the fields of a point. The scale reaches at least `least`, in powers of `base`. */
function chart(title, series, write, { least = 2, base = 10 } = {}) {
  let [points, pointer] = [[], null];
  const point = (event) => {
    const { left, width } = plot.getBoundingClientRect();
    pointer = event.type === "pointerleave" ? null : (event.clientX - left) / width;
    draw();
  };
  const shape = { viewBox: "0 0 1000 100", preserveAspectRatio: "none", role: "img", "aria-label": title };
  const plot = h("svg", { ...shape, pointermove: point, pointerleave: point });
  const [legend, yScale, xScale] = ["legend", "scale y", "scale x"].map((name) => h("div", { class: name }));
  const lines = Object.entries(series);

  function draw() {
    const end = points.at(-1)?.time_ms ?? Date.now();
    const span = Math.max(SPAN_MS_MIN, end - (points[0]?.time_ms ?? end));
    const top = ceiling(Math.max(least, ...lines.flatMap(([, field]) => points.map((at) => at[field] ?? 0))), base);
    const x = (at) => (1000 - ((end - at.time_ms) / span) * 1000).toFixed(1);
    const distance = (at) => Math.abs(x(at) - (pointer ?? 1) * 1000);
    const chosen = points.toSorted((a, b) => distance(a) - distance(b))[0];

    const line = ([, field], index) => {
      const known = points.filter((at) => at[field] != null);
      if (known.length === 0) return null;
      const d = `M${known.map((at) => `${x(at)} ${(100 - (at[field] / top) * 100).toFixed(1)}`).join("L")}`;
      const area = h("path", { class: `area series-${index}`, d: `${d}V100H${x(known[0])}Z` });
      return [area, h("path", { class: `series-${index}`, d })];
    };
    const isPointed = pointer != null && chosen != null;
    const cursor = isPointed && h("path", { class: "cursor", d: `M${x(chosen)} 0V100` });
    fill(plot, h("path", { class: "rule", d: "M0 0H1000M0 50H1000M0 100H1000" }), lines.map(line), cursor);
    fill(yScale, [top, top / 2, 0].map((value) => h("span", {}, write(value))));
    fill(xScale, [1, 0.5, 0].map((back) => h("span", {}, format.clock(end - back * span))));
    const key = ([label, field], index) =>
      h("span", {}, h("i", { class: `series-${index}` }), `${label} `, h("b", {}, write(chosen?.[field])));
    fill(legend, isPointed && h("span", {}, format.clock(chosen.time_ms)), lines.map(key));
  }

  const show = (history) => {
    points = history;
    draw();
  };
  return Object.assign(card(title, legend, h("div", { class: "chart" }, yScale, plot, xScale)), { show });
}

export const lagChart = (title, label) => chart(title, { [label]: "lag" }, format.short);

export const rateChart = (series = { In: "produce_rate", Out: "consume_rate" }) =>
  chart("Messages a second", series, format.rate);

export function networkChart() {
  const series = { Received: "received_bytes_rate", Sent: "sent_bytes_rate" };
  return chart("Network", series, (value) => (value == null ? "–" : `${format.bytes(value)}/s`), { base: 1024 });
}

export const commitChart = () => chart("Commit latency", { Mean: "commit_seconds" }, format.duration, { least: 0.001 });
