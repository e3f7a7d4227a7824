"""Millrun's targets, and the verdict on each."""

from dataclasses import dataclass, replace

from .brokers import LABELS, SYNCING
from .cases import CASES, KAFKA, RABBITS, SYNCING_KAFKA
from .results import (
    Figure,
    Results,
    at,
    disk_percent,
    idle_megabytes,
    latency,
    peak_megabytes,
    per_cpu,
    rate,
    ready_seconds,
)
from .tables import markdown

OURS = ("millrun",)


@dataclass(frozen=True)
class Target:
    """Millrun's median of a figure, as a multiple of the best among `peers`."""

    name: str
    measure: str
    figure: Figure
    peers: tuple[str, ...]
    """None for a figure that is a multiple already."""
    goal: float
    at_most: bool = False
    of_base: bool = False
    """Whether the peers' figure is from the case's base."""
    or_disk_percent: int = 0
    """The share of fio's rate that meets the target too."""

    def row(self, results: Results) -> list[str]:
        goal = f"{'at most' if self.at_most else 'at least'} {self.goal:g}x"
        goal += f", or {self.or_disk_percent}% of fio" if self.or_disk_percent else ""
        measure, multiple = self.measure, results.median(self.name, "millrun", self.figure)
        if self.peers:
            against, theirs = self._best(results)
            measure += f", against {against}"
            multiple = multiple / theirs if multiple and theirs else None
        if multiple is None:
            has_failed = any(results.has_failed(self.name, each) for each in OURS + self.peers)
            return [self.name, measure, goal, "", "**failed**" if has_failed else "not measured"]
        found = f"{multiple:,.2f}x" if multiple >= 0.1 else f"{multiple:.3f}x"
        is_met = multiple <= self.goal if self.at_most else multiple >= self.goal
        if self.or_disk_percent:
            percent = results.median(self.name, "millrun", disk_percent) or 0
            found += f"; {percent:.0f}% of fio"
            is_met |= percent >= self.or_disk_percent
        return [self.name, measure, goal, found, "met" if is_met else "**missed**"]

    def _best(self, results: Results) -> tuple[str, float | None]:
        """A peer that had no time for the case itself is taken at its base, which flatters it."""
        case, figures = CASES[self.name], {}
        for peer in self.peers:
            is_spared = peer in case.slow and not results.of(case.name, peer)
            name = case.base if self.of_base or is_spared else case.name
            label = LABELS[peer] + ("" if name == case.name else f" in `{name}`")
            if figure := results.median(name, peer, self.figure):
                figures[label] = figure
        if not figures:
            return LABELS[self.peers[0]], None
        return (min if self.at_most else max)(figures.items(), key=lambda each: each[1])


def _speed(name: str, peers: tuple[str, ...], cpu: int, speed: int, disk: int = 0) -> list[Target]:
    return [
        Target(name, "Messages per CPU-s", per_cpu, peers, cpu),
        Target(name, "Messages/s", rate, peers, speed, or_disk_percent=disk),
    ]


def _targets(memory_bytes: float) -> list[Target]:
    def budget_share(run: dict[str, float]) -> float:
        return run["peak_resident_bytes"] / memory_bytes

    def cost(run: dict[str, float]) -> float | None:
        messages = per_cpu(run)
        return 1 / messages if messages else None

    drained, p99 = at("consume", "messages_per_second"), at("produce", "latency_ms", "p99")
    targets = [
        *_speed("typical", KAFKA, 3, 2, 80),
        *_speed("bulk", KAFKA, 3, 2, 80),
        # Its batches go through the journal, and so are written twice.
        *_speed("keyed", KAFKA, 4, 2, 40),
        Target("keyed", "Messages/s", rate, SYNCING_KAFKA, 5),
        *_speed("zstd", KAFKA, 2, 2, 80),
        *_speed("pipeline", KAFKA, 2, 2, 80),
        Target("drain", "Backlog read/s", drained, KAFKA, 1),
        Target("drain", "Producers' p99", p99, OURS, 2, at_most=True, of_base=True),
        *_speed("exactly-once", KAFKA, 2, 2),
        *_speed("queue-100", RABBITS, 20, 10),
        *_speed("queue-1k", RABBITS, 10, 6),
        *_speed("routed", RABBITS, 10, 10),
        Target("rpc", "Calls/s", rate, RABBITS, 2),
        *_speed("backlog", RABBITS, 10, 10),
        Target("backlog", "Peak RSS", peak_megabytes, RABBITS, 0.25, at_most=True),
    ]
    for peer in KAFKA + SYNCING_KAFKA + RABBITS:
        share = 0.5 if peer in SYNCING else 1
        high = Target(f"latency-{peer}", "p99", latency("p99"), (peer,), share, at_most=True)
        targets += [high, replace(high, measure="p99.9", figure=latency("p999"))]
    targets += [
        Target("start", "Time to ready", ready_seconds, KAFKA, 0.05, at_most=True),
        Target("restart", "Time to ready", ready_seconds, KAFKA, 0.2, at_most=True),
        Target("idle", "RSS", idle_megabytes, RABBITS, 0.2, at_most=True),
    ]
    for name in [name for name, case in CASES.items() if case.table == "scale"] + ["backlog"]:
        targets += [
            Target(name, "CPU per message", cost, OURS, 1.5, at_most=True, of_base=True),
            Target(name, "Peak RSS, against `--memory`", budget_share, (), 1, at_most=True),
        ]
    return targets


def render(results: Results, names: list[str]) -> str:
    targets = _targets(results.millrun.get("memory_bytes", 0))
    rows = [target.row(results) for target in targets if target.name in names]
    met = sum(row[-1] == "met" for row in rows)
    table = markdown(["Workload", "Measure", "Target", "Result", "Verdict"], rows)
    return table and f"{table}\n{met} of {len(rows)} targets are met.\n"
