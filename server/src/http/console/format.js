// Figures and values as text. One that is unknown is a dash.

import { h, muted } from "./dom.js";

const known = (write) => (value) => (value == null ? "–" : write(value));
const whole = new Intl.NumberFormat("en");
const brief = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const count = known(whole.format);
export const short = known(brief.format);
export const rate = known((value) => `${brief.format(value < 1 ? value.toFixed(2) : value)}/s`);
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const bytes = known((value) => {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(value, 1)) / 10));
  const scaled = value / 1024 ** power;
  return `${+scaled.toFixed(power > 0 && scaled < 100 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
});

export const duration = known((seconds) => {
  if (seconds < 1) return `${+(seconds * 1000).toPrecision(3)} ms`;
  const units = [[172800, 86400, "days"], [7200, 3600, "h"], [120, 60, "min"], [0, 1, "s"]];
  const [, size, unit] = units.find(([least]) => seconds >= least);
  return `${Math.round(seconds / size)} ${unit}`;
});

// Swedish dates are ISO 8601's, and these are in the browser's time zone.
export const moment = (ms) => (ms < 0 ? "–" : new Date(ms).toLocaleString("sv"));
export const clock = (ms) => new Date(ms).toLocaleTimeString("sv");

/** How long a lag will take to go, by what the broker worked out. */
export function recovery(lag, seconds) {
  if (lag == null) return "–";
  if (lag === 0) return muted("caught up");
  return seconds == null ? h("span", { class: "warning" }, "not shrinking") : duration(Math.max(seconds, 1));
}

/** A key, a body or a field of a table. Bytes that are not UTF-8 come in base64, and are shown in hexadecimal. */
export function value(data) {
  if (typeof data === "string") return data;
  if (typeof data?.base64 !== "string") return JSON.stringify(data);
  return Array.from(atob(data.base64), (byte) => byte.charCodeAt(0).toString(16).padStart(2, "0")).join(" ");
}

/** A table's fields, which a client named, and whose values may be anything. */
export const fields = (table = {}) =>
  Object.entries(table).map(([name, data]) => [name, typeof data === "string" ? data : JSON.stringify(data)]);
