"""Measure Millrun beside Apache Kafka and RabbitMQ, on this machine.

examples:
  benches/compare typical --rounds 1          one workload, in about a minute
  benches/compare --write                     the four main ones, into docs/performance.md
  benches/compare queue-100 queue-1k          beside RabbitMQ
  benches/compare commits rebalance rebalance-848 --brokers millrun,kafka
  benches/compare typical -- --mode end-to-end --rate 50000     flags for `millrun bench`
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from . import machine, page, script
from .brokers import LABELS, ROOT, Broker, Failed, speaks, started
from .tables import TABLES, Run, flow

MAIN = ["bulk", "typical", "keyed", "zstd"]
WORKLOADS = {name: [name] for name in [*MAIN, "pipeline", "drain", "commits", "rebalance"]}
WORKLOADS["rebalance-848"] = ["rebalance", "--protocol=consumer"]
WORKLOADS |= {"queue-100": ["queue"], "queue-1k": ["queue", "--size=1KiB"]}
RUN_SECONDS_MAX = 300


def main() -> int:
    return script.run(_compare, _options())


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "workloads",
        nargs="*",
        default=MAIN,
        help=f"of {', '.join(WORKLOADS)} (default: the first four)",
    )
    add(
        "--brokers",
        type=lambda text: text.split(","),
        default=list(LABELS),
        help=f"of {','.join(LABELS)} (all that run the workloads)",
    )
    add("--rounds", type=int, default=3, help="runs of each workload on each broker (3)")
    add("--duration", default="3s", help="the longest timed part (3s)")
    add("--bytes", default="3GiB", help="the most payload in a timed part (3GiB)")
    add(
        "--jvm-warmup",
        default="5s",
        help="load before a JVM's first run of a workload; twice before its first (5s)",
    )
    add("--input", type=Path, help="the lines for zstd (default: a system log)")
    add(
        "--scratch",
        type=Path,
        default=Path("/var/tmp"),
        help="a directory on the disk to measure (/var/tmp)",
    )
    add("--millrun", type=Path, help="a binary to use instead of building one")
    add("--write", action="store_true", help="update docs/performance.md and its chart")
    words = sys.argv[1:]
    ours = words.index("--") if "--" in words else len(words)
    options = parser.parse_args(words[:ours], argparse.Namespace(flags=words[ours + 1 :]))
    if unknown := {*options.workloads} - {*WORKLOADS} | {*options.brokers} - {*LABELS}:
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    if idle := [name for name in options.workloads if not _runners(options.brokers, name)]:
        parser.error(f"none of --brokers runs {', '.join(idle)}")
    needed = {name for each in options.workloads for name in _runners(options.brokers, each)}
    options.brokers = [name for name in options.brokers if name in needed]
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.write and options.flags:
        parser.error("--write publishes the workloads as defined, so takes no flags after --")
    if options.input and not ("zstd" in options.workloads and options.input.is_file()):
        parser.error("--input names a file for the zstd workload")
    return options


def _is_amqp(workload: str) -> bool:
    return WORKLOADS[workload][0] == "queue"


def _runners(brokers: list[str], workload: str) -> list[str]:
    return [name for name in brokers if speaks(name, amqp=_is_amqp(workload))]


def _compare(options: argparse.Namespace) -> None:
    if not shutil.which("fio"):
        raise Failed("fio measures the disk, and is not installed")
    hardware, millrun = machine.describe(options.scratch), options.millrun or script.build()
    for peer in {name.partition("-")[0] for name in options.brokers} - {"millrun"}:
        subprocess.run(
            [ROOT / f"benches/peers/{peer}-install"], check=True, stdout=subprocess.DEVNULL
        )
    raw = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "millrun", "compare")
    raw.mkdir(parents=True, exist_ok=True)
    raw /= time.strftime("%Y%m%dT%H%M%SZ.json", time.gmtime())

    runs: list[Run] = []
    # Kafka looks for segments to delete every five minutes, which no run would see.
    properties = ["log.retention.check.interval.ms=1000"] if "pipeline" in options.workloads else []
    with ExitStack() as stack:
        scratch = Path(
            stack.enter_context(
                tempfile.TemporaryDirectory(prefix="millrun-compare-", dir=options.scratch)
            )
        )
        names = dict.fromkeys(options.brokers)
        brokers = [
            stack.enter_context(started(name, millrun, scratch, properties)) for name in names
        ]
        for run in _rounds(options, millrun, scratch, brokers):
            runs.append(run)
            raw.write_text(json.dumps({"hardware": hardware, "runs": runs}, indent=1))

    disk = sorted({run["disk"] / 1e6 for run in runs})
    hardware += f". fio wrote {disk[len(disk) // 2]:,.0f} MB/s ({disk[0]:,.0f} to {disk[-1]:,.0f})."
    hardware += "".join(f" Millrun's I/O path: {broker.io}." for broker in brokers if broker.io)
    hardware += (
        f" Rounds: {options.rounds}, each run at most {options.duration} and {options.bytes}."
    )
    print(hardware, *filter(None, (table.render(table.rows(runs)) for table in TABLES)), sep="\n\n")
    print(f"Every run is in {raw}", file=sys.stderr)
    if options.write:
        page.write(ROOT / "docs/performance.md", hardware, runs)


def _rounds(
    options: argparse.Namespace, millrun: Path, scratch: Path, brokers: list[Broker]
) -> Iterator[Run]:
    for index in range(options.rounds):
        disk = machine.disk_bytes_per_second(scratch)
        for workload in options.workloads:
            runners = [each for each in brokers if speaks(each.name, amqp=_is_amqp(workload))]
            first = index % len(runners)
            for broker in runners[first:] + runners[:first]:
                is_cold, began = index == 0 and broker.name.startswith("kafka"), time.monotonic()
                if is_cold and workload == next(w for w in options.workloads if not _is_amqp(w)):
                    _bench(options, millrun, broker, workload, options.jvm_warmup)
                run = _bench(
                    options, millrun, broker, workload, options.jvm_warmup if is_cold else "500ms"
                )
                figure = (
                    f"{flow(run)['messages_per_second']:,.0f}/s"
                    if flow(run)
                    else f"{run['settle_seconds']:.2f} s"
                )
                took = time.monotonic() - began
                print(
                    f"round {index + 1}: {workload} on {broker.name}: {figure} (took {took:.0f} s)",
                    file=sys.stderr,
                )
                yield run | {
                    "name": workload,
                    "peer": broker.name,
                    "round": index + 1,
                    "disk": disk,
                }


def _bench(
    options: argparse.Namespace, millrun: Path, broker: Broker, workload: str, warmup: str
) -> Run:
    flags: dict[str, object] = {"--broker-pid": broker.pid, "--warmup": warmup}
    if _is_amqp(workload):
        flags["--amqp"] = f"amqp://{broker.amqp}"
        flags["--queue-type"] = "quorum" if broker.name == "rabbitmq-quorum" else "classic"
    else:
        flags["--kafka"] = broker.address
    flags["--duration"] = "60s" if workload.startswith("rebalance") else options.duration
    if not workload.startswith(("commits", "rebalance")):
        flags["--bytes"] = options.bytes
    if workload == "zstd" and options.input:
        flags["--input"] = options.input
    if workload == "drain":
        flags["--evict"] = broker.directory
    given = {flag.partition("=")[0] for flag in options.flags}
    words = [f"{flag}={value}" for flag, value in flags.items() if flag not in given]
    command = [str(millrun), "bench", "--json", *WORKLOADS[workload], *words, *options.flags]
    with broker.turn():
        done = subprocess.run(command, stdout=subprocess.PIPE, timeout=RUN_SECONDS_MAX, check=False)
        if done.returncode != 0:
            raise broker.failure(f"{workload} ended with status {done.returncode}")
    report: Run = json.loads(done.stdout)
    return report
