"""Turns results into Markdown tables."""

import statistics
from dataclasses import dataclass, field

from .brokers import LABELS, SYNCING
from .cases import CASES
from .results import (
    Figure,
    Results,
    at,
    disk_percent,
    generator_share,
    idle_megabytes,
    latency,
    megabytes,
    peak_megabytes,
    per_cpu,
    rate,
    ready_seconds,
    stolen_percent,
)

GENERATOR_BUSY_SHARE = 0.85
DISK_BUSY_PERCENT = 80
TEXT_HEADINGS = ("Case", "Unit", "Workload", "Broker", "Note", "Measure", "Target", "Verdict")


@dataclass
class Column:
    heading: str
    figure: Figure
    spread: bool = False
    digits: int = 0

    def cell(self, results: Results, name: str, peer: str) -> str:
        if not (values := results.values(name, peer, self.figure)):
            return ""
        median = statistics.median(values)
        cell = f"{median:,.{self.digits}f}"
        if self.spread and len(values) > 1 and median:
            cell += f" ±{(max(values) - min(values)) / 2 / median:.0%}"
        return cell


@dataclass
class Table:
    columns: list[Column]
    leads: dict[str, Figure] = field(default_factory=dict)
    less_is_better: bool = False

    def render(self, results: Results, names: list[str]) -> str:
        rows = [
            self._row(results, name, peer)
            for name in names
            for peer in LABELS
            if results.of(name, peer)
        ]
        figures = [column.heading for column in self.columns]
        return markdown(["Workload", "Broker", *figures, *self.leads, "Rounds", "Note"], rows)

    def _row(self, results: Results, name: str, peer: str) -> list[str]:
        cells = [column.cell(results, name, peer) for column in self.columns]
        for figure in self.leads.values():
            ours, theirs = (results.median(name, each, figure) for each in ("millrun", peer))
            if peer == "millrun" or not ours or not theirs:
                cells.append("")
            else:
                cells.append(f"{theirs / ours if self.less_is_better else ours / theirs:.2f}x")
        rounds = len(results.of(name, peer))
        return [name, LABELS[peer], *cells, str(rounds), _note(results, name, peer)]


def markdown(headings: list[str], rows: list[list[str]]) -> str:
    if not rows:
        return ""
    widths = [max(3, *map(len, column)) for column in zip(headings, *rows, strict=True)]
    layout = [(n, each in TEXT_HEADINGS) for n, each in zip(widths, headings, strict=True)]
    rule = ["-" * (width - 1) + ("-" if is_text else ":") for width, is_text in layout]
    padded = (
        (
            cell.ljust(width) if is_text else cell.rjust(width)
            for cell, (width, is_text) in zip(line, layout, strict=True)
        )
        for line in [headings, rule, *rows]
    )
    return "".join(f"| {' | '.join(cells)} |\n" for cells in padded)


def _note(results: Results, name: str, peer: str) -> str:
    if results.has_failed(name, peer):
        return "**failed**"
    if not CASES[name].words:
        return ""
    notes = []
    if (results.median(name, peer, generator_share) or 0) > GENERATOR_BUSY_SHARE:
        notes.append("generator-bound")
    # A broker that does not sync writes to memory, and is not held to the disk's rate.
    if peer in SYNCING and (results.median(name, peer, disk_percent) or 0) >= DISK_BUSY_PERCENT:
        notes.append("disk-bound")
    runs = results.of(name, peer)
    if any(run["skipped"] for run in runs):
        notes.append("retention overtook a consumer")
    if name == "pipeline" and not all("had deleted" in run["check"]["detail"] for run in runs):
        notes.append("retention was idle in a round")
    if any(run["cpu"]["rest_after_seconds"] is None for run in runs):
        notes.append("still busy afterwards")
    return "; ".join(notes)


RATE = Column("Messages/s", rate, spread=True)
INTAKE = [
    Column("MB/s in", megabytes("produce", "payload_bytes")),
    Column("% of disk", disk_percent),
]
COSTS = [
    Column("p99, ms", latency("p99"), digits=1),
    Column("Per broker CPU-s", per_cpu, spread=True),
    Column("Per machine CPU-s", at("cpu", "messages_per_machine_second")),
]
PEAK = Column("Peak RSS, MB", peak_megabytes)
LEADS = {"Millrun's lead": rate, "Lead per CPU-s": per_cpu}
SETTLE = Column("Settles in, ms", at("settle_seconds", scale=1e3), spread=True)
TABLES = {
    "throughput": Table(
        [RATE, *INTAKE, Column("MB/s out", megabytes("consume", "batch_bytes")), *COSTS], LEADS
    ),
    "queues": Table([RATE, *INTAKE, *COSTS, PEAK], LEADS),
    "latency": Table(
        [
            Column("Offered/s", at("settings", "rate")),
            Column("Messages/s", rate),
            Column("p50, ms", latency("p50"), digits=2),
            Column("p99, ms", latency("p99"), spread=True, digits=2),
            Column("p99.9, ms", latency("p999"), spread=True, digits=2),
            Column("Stolen, %", stolen_percent),
        ]
    ),
    "scale": Table([RATE, *COSTS, PEAK]),
    "restart": Table(
        [
            Column("Ready in, s", ready_seconds, spread=True, digits=3),
            Column("Idle RSS, MB", idle_megabytes, spread=True),
        ],
        {"Millrun's lead": lambda run: ready_seconds(run) or idle_megabytes(run)},
        less_is_better=True,
    ),
    "rebalance": Table(
        [SETTLE, Column("Broker CPU, ms", at("cpu", "broker_seconds", scale=1e3), spread=True)],
        {"Millrun's lead": SETTLE.figure},
        less_is_better=True,
    ),
}
