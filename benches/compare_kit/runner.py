"""Runs one trial at a time, on brokers that it keeps warm."""

import argparse
import json
import shutil
import subprocess
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from . import startup
from .brokers import LABELS, Broker, Failed, started
from .cases import Case, Trial
from .results import Results, Run, rate

# Kafka looks for segments to delete every five minutes, which `pipeline` would never see.
PROPERTIES = ["log.retention.check.interval.ms=1000"]
WARMUP, FIRST_JVM_WARMUP = "500ms", "5s"


@dataclass
class Kept:
    broker: Broker
    stack: ExitStack
    has_run: set[str] = field(default_factory=set)
    """The workloads that it has been warmed up for."""


@dataclass
class Runner:
    options: argparse.Namespace
    millrun: Path
    scratch: Path
    results: Results
    kept: dict[Path, Kept] = field(default_factory=dict)

    def close(self) -> None:
        while self.kept:
            self.kept.popitem()[1].stack.close()

    def run(self, trial: Trial) -> Run:
        case, name = trial.case, trial.broker
        if not case.words:
            return startup.measure(case.name, name, self.millrun, self.scratch, self.options.smoke)
        pace = [f"--rate={self._half_rate(trial)}"] if case.table == "latency" else []
        home, is_sound = self.scratch / f"{'fresh' if case.fresh else 'warm'}-{name}", False
        try:
            kept, warmup = self._broker(name, home), WARMUP
            workload = case.words.split()[0]
            if name.startswith("kafka") and workload not in kept.has_run:
                warmup = case.jvm_warmup
                if not kept.has_run:
                    self._bench(kept.broker, case, FIRST_JVM_WARMUP, [])
            kept.has_run.add(workload)
            report, is_sound = self._bench(kept.broker, case, warmup, pace), True
            return report
        finally:
            # After a failure there is no telling what the broker still holds.
            if case.fresh or not is_sound:
                if home in self.kept:
                    self.kept.pop(home).stack.close()
                shutil.rmtree(home, ignore_errors=True)

    def _broker(self, name: str, home: Path) -> Kept:
        if home not in self.kept:
            home.mkdir(exist_ok=True)
            stack = ExitStack()
            broker = stack.enter_context(started(name, self.millrun, home, PROPERTIES))
            self.kept[home] = Kept(broker, stack)
            self.results.millrun |= broker.ready
        return self.kept[home]

    def _half_rate(self, trial: Trial) -> int:
        """Half the peer's rate flat out. Millrun and the peer get the same in any one round."""
        case, (peer,) = trial.case, trial.case.peers
        for other in {*case.brokers} - {trial.broker}:
            for run in self.results.of(case.name, other):
                if run["round"] == trial.round and "failed" not in run:
                    return int(run["settings"]["rate"])
        if not (top := self.results.median(case.base, peer, rate)):
            raise Failed(f"its rate comes from {case.base} on {LABELS[peer]}, which has no result")
        return max(round(top / 2), 1)

    def _bench(self, broker: Broker, case: Case, warmup: str, more: list[str]) -> Run:
        workload, *words = case.words.split()
        words += [f"--broker-pid={broker.pid}", f"--warmup={warmup}", *more]
        words += [f"--amqp=amqp://{broker.amqp}" if case.is_amqp else f"--kafka={broker.address}"]
        if broker.name == "millrun":
            words += case.ours.split()
        if broker.name == "rabbitmq-quorum":
            words.append("--queue-type=quorum")
        if workload == "zstd" and self.options.input:
            words.append(f"--input={self.options.input}")
        if workload == "drain":
            words.append(f"--evict={broker.directory}")
        if self.options.smoke:
            words += ["--warmup=100ms", *case.smoke.split()]
        given = {flag.partition("=")[0] for flag in self.options.flags}
        last = {word.partition("=")[0]: word for word in words}
        words = [word for flag, word in last.items() if flag not in given] + self.options.flags
        with broker.turn():
            command = [str(self.millrun), "bench", "--json", workload, *words]
            done = subprocess.run(command, capture_output=True, check=False)
            if done.returncode != 0:
                said = done.stderr.decode(errors="replace").strip()
                raise broker.failure(f"status {done.returncode}: {said}")
        report: Run = json.loads(done.stdout)
        return report
