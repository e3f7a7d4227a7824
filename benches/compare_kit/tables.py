"""Turns runs into Markdown tables, and reads them back so that a partial run can be merged in."""

import re
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .brokers import LABELS, SYNCING

Run = dict[str, Any]
"""A report of `millrun bench --json`, plus the workload's `name`, the `peer` and fio's `disk`."""
Rows = dict[tuple[str, str], dict[str, str]]
"""Cells by heading, for each workload and broker."""

RATE, PER_CPU, SETTLE, CPU = "Messages/s", "Per broker CPU-s", "Settles in, ms", "Broker CPU, ms"
GENERATOR_BUSY_SHARE = 0.85
DISK_BUSY_SHARE = 0.8


@dataclass
class Column:
    heading: str
    value: Callable[[Run], float | None]
    spread: bool = False
    digits: int = 0

    def cell(self, runs: list[Run]) -> str:
        values = [value for run in runs if (value := self.value(run)) is not None]
        if not values:
            return ""
        median = statistics.median(values)
        cell = f"{median:,.{self.digits}f}"
        if self.spread and len(values) > 1 and median:
            cell += f" ±{(max(values) - min(values)) / 2 / median:.0%}"
        return cell


@dataclass
class Table:
    region: str
    columns: list[Column]
    ratios: dict[str, str]
    """The heading of each ratio, and of the column that it compares."""
    takes: Callable[[Run], bool]
    less_is_better: bool = False
    against_best: bool = False
    """Whether a ratio is given only for the peer that did best."""

    def rows(self, runs: list[Run]) -> Rows:
        groups: dict[tuple[str, str], list[Run]] = {}
        for run in runs:
            if self.takes(run):
                groups.setdefault((run["name"], LABELS[run["peer"]]), []).append(run)
        return {
            key: {column.heading: column.cell(group) for column in self.columns}
            | {"Limit": _limit(group)}
            for key, group in groups.items()
        }

    def render(self, rows: Rows) -> str:
        if not rows:
            return ""
        figures = [column.heading for column in self.columns]
        lines = [["Workload", "Broker", *figures, *self.ratios, "Limit"]]
        workloads = list(dict.fromkeys(workload for workload, _ in rows))
        for key in sorted(
            rows, key=lambda key: (workloads.index(key[0]), list(LABELS.values()).index(key[1]))
        ):
            ratios = [self._ratio(rows, key, heading) for heading in self.ratios.values()]
            lines.append(
                [
                    *key,
                    *(rows[key].get(heading, "") for heading in figures),
                    *ratios,
                    rows[key]["Limit"],
                ]
            )
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        is_text = [heading in ("Workload", "Broker", "Limit") for heading in lines[0]]
        layout = list(zip(widths, is_text, strict=True))
        lines.insert(1, ["-" * (width - 1) + ("-" if text else ":") for width, text in layout])
        padded = (
            (
                cell.ljust(width) if text else cell.rjust(width)
                for cell, (width, text) in zip(line, layout, strict=True)
            )
            for line in lines
        )
        return "".join(f"| {' | '.join(cells)} |\n" for cells in padded)

    def _ratio(self, rows: Rows, key: tuple[str, str], heading: str) -> str:
        ours, theirs = (
            number(rows.get((key[0], "Millrun"), {}).get(heading, "")),
            number(rows[key][heading]),
        )
        if key[1] == "Millrun" or not ours or not theirs:
            return ""
        peers = (cells for at, cells in rows.items() if at[0] == key[0] and at[1] != "Millrun")
        if self.against_best and any((number(cells[heading]) or 0) > theirs for cells in peers):
            return ""
        return f"{theirs / ours if self.less_is_better else ours / theirs:.2f}x"


def parse(text: str) -> Rows:
    lines = [
        [cell.strip() for cell in line.split("|")[1:-1]]
        for line in text.splitlines()
        if line.startswith("|")
    ]
    return {(line[0], line[1]): dict(zip(lines[0], line, strict=True)) for line in lines[2:]}


def number(cell: str) -> float | None:
    found = re.match(r"[\d,.]+", cell)
    return float(found[0].replace(",", "")) if found else None


def is_queue(run: Run) -> bool:
    return bool(run["workload"] == "queue")


def flow(run: Run) -> Run:
    if is_queue(run):
        # A message counts once it is both confirmed and consumed.
        slower: Run = max(run["produce"], run["consume"], key=lambda each: each["seconds"])
        return slower
    return run["produce"] or run["consume"] or run["commit"] or {}


def _megabytes(part: str, field: str) -> Callable[[Run], float | None]:
    return lambda run: run[part][field] / run[part]["seconds"] / 1e6 if run[part] else None


def _disk_share(run: Run) -> float | None:
    stored = _megabytes("produce", "payload_bytes" if is_queue(run) else "batch_bytes")(run)
    return None if stored is None else 100 * stored * 1e6 / float(run["disk"])


def _p99(run: Run) -> float | None:
    """To receipt where consumers follow the tail, and otherwise to the acknowledgement."""
    latency = (run["consume"] or {}).get("latency_ms") or flow(run)["latency_ms"]
    return float(latency["p99"]) if latency else None


def _limit(runs: list[Run]) -> str:
    if not flow(runs[0]):
        return ""
    if (
        statistics.median(run["cpu"]["generator_seconds"] / flow(run)["seconds"] for run in runs)
        > GENERATOR_BUSY_SHARE
    ):
        return "generator"
    # A broker that does not sync writes to memory, and is not held to the disk's rate.
    syncs = runs[0]["peer"] in SYNCING
    return (
        "disk"
        if syncs
        and statistics.median(_disk_share(run) or 0 for run in runs) >= 100 * DISK_BUSY_SHARE
        else ""
    )


THROUGHPUT = Table(
    "throughput",
    [
        Column(RATE, lambda run: flow(run)["messages_per_second"], spread=True),
        Column("MB/s in", _megabytes("produce", "payload_bytes")),
        Column("% of disk", _disk_share),
        Column("MB/s out", _megabytes("consume", "batch_bytes")),
        Column("p99, ms", _p99, digits=1),
        Column(PER_CPU, lambda run: run["cpu"]["messages_per_broker_second"], spread=True),
        Column("Per machine CPU-s", lambda run: run["cpu"]["messages_per_machine_second"]),
    ],
    {"Millrun's lead": RATE, "Lead per CPU-s": PER_CPU},
    lambda run: run["settle_seconds"] is None and not is_queue(run),
)
REBALANCE = Table(
    "rebalance",
    [
        Column(SETTLE, lambda run: 1e3 * run["settle_seconds"], spread=True),
        Column(CPU, lambda run: 1e3 * run["cpu"]["broker_seconds"], spread=True),
    ],
    {"Millrun's lead": SETTLE},
    lambda run: run["settle_seconds"] is not None,
    less_is_better=True,
)
QUEUES = Table(
    "queues",
    [
        *(column for column in THROUGHPUT.columns if column.heading != "MB/s out"),
        Column("Peak RSS, MB", lambda run: run["peak_resident_bytes"] / 1e6),
    ],
    THROUGHPUT.ratios,
    is_queue,
    against_best=True,
)
TABLES = [THROUGHPUT, REBALANCE, QUEUES]
