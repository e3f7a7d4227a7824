"""Every run's report, saved as it comes, and the figures that are read from one."""

import json
import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from . import script
from .brokers import Failed

Run = dict[str, Any]
"""The case's `name`, the `peer`, the `round`, the seconds it `took` and fio's `disk`; and either
why it `failed`, or what was measured, which is mostly the report of `millrun bench --json`."""
Figure = Callable[[Run], float | None]


@dataclass
class Results:
    hardware: str
    variant: str
    """How the workloads differ from their definitions, if they do."""
    runs: list[Run] = field(default_factory=list)
    sittings: list[float] = field(default_factory=list)
    """The seconds that each command which added runs took."""
    millrun: dict[str, Any] = field(default_factory=dict)
    """What Millrun said when it was ready."""

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            return cls(**json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise Failed(f"{path} is not a file of results: {error}") from error

    def save(self, path: Path) -> None:
        script.save(path, asdict(self))

    def of(self, name: str, peer: str) -> list[Run]:
        return [run for run in self.runs if (run["name"], run["peer"]) == (name, peer)]

    def has_failed(self, name: str, peer: str) -> bool:
        return any("failed" in run for run in self.of(name, peer))

    def values(self, name: str, peer: str, figure: Figure) -> list[float]:
        """None at all if a round failed: a median must not hide that."""
        runs = [] if self.has_failed(name, peer) else self.of(name, peer)
        return [value for run in runs if (value := figure(run)) is not None]

    def median(self, name: str, peer: str, figure: Figure) -> float | None:
        values = self.values(name, peer, figure)
        return statistics.median(values) if values else None


def at(*path: str, scale: float = 1) -> Figure:
    """The figure at a path in the report, if the run has that part."""

    def figure(run: Run) -> float | None:
        found: Any = run
        for key in path:
            found = (found or {}).get(key)
        return None if found is None else scale * float(found)

    return figure


def _flow(run: Run) -> Run:
    return next((run[part] for part in ("produce", "commit", "call") if run.get(part)), {})


def _seconds(run: Run) -> float:
    """A message in a queue counts once it is both confirmed and consumed."""
    return float(run["seconds"] or _flow(run)["seconds"])


def rate(run: Run) -> float | None:
    return _flow(run)["messages"] / _seconds(run) if _flow(run) else None


def megabytes(part: str, key: str) -> Figure:
    return lambda run: run[part][key] / run[part]["seconds"] / 1e6 if run[part] else None


def disk_percent(run: Run) -> float | None:
    """Of fio's rate. Compressed batches count as they were sent."""
    if not (flow := run["produce"]):
        return None
    stored = min(flow["payload_bytes"], flow["batch_bytes"] or flow["payload_bytes"])
    return float(100 * stored / flow["seconds"] / run["disk"])


def latency(quantile: str) -> Figure:
    """To receipt where consumers follow the tail, and otherwise to the acknowledgement."""
    to_receipt, otherwise = at("consume", "latency_ms", quantile), at("latency_ms", quantile)
    return lambda run: to_receipt(run) or otherwise(_flow(run))


def generator_share(run: Run) -> float | None:
    return run["cpu"]["generator_seconds"] / _seconds(run) if _flow(run) else None


def stolen_percent(run: Run) -> float | None:
    """Of one core."""
    return 100 * run["cpu"]["stolen_seconds"] / _seconds(run) if _flow(run) else None


per_cpu = at("cpu", "messages_per_broker_second")
peak_megabytes = at("peak_resident_bytes", scale=1e-6)
ready_seconds = at("ready_seconds")
idle_megabytes = at("idle_resident_bytes", scale=1e-6)
