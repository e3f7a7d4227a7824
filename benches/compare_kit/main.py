"""Measure Millrun beside Apache Kafka and RabbitMQ on this machine, and judge it by its targets.

examples:
  benches/compare --results all.json --write     everything, into docs/performance.md
  benches/compare typical --rounds 1             one workload, in about a minute
  benches/compare keyed rpc --brokers millrun --results all.json --write     those again
  benches/compare --results all.json --report    the tables, running nothing
  benches/compare --smoke                        does it all work?
  benches/compare typical -- --mode end-to-end --rate 50000     flags for `millrun bench`
"""

import argparse
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from harness.process import ROOT

from . import machine, page, script
from .brokers import LABELS, Failed
from .cases import CASES, trials
from .results import Results
from .runner import Runner
from .sitting import sit


def main() -> int:
    return script.run(_compare, _options())


def _options() -> argparse.Namespace:
    parser = script.parser(__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", help=f"of {', '.join(CASES)} (all)")
    add(
        "--brokers",
        type=lambda text: text.split(","),
        default=list(LABELS),
        help=f"of {','.join(LABELS)} (all)",
    )
    add("--rounds", type=int, help="runs of each workload on each broker (3; 1 with --smoke)")
    add("--minutes", type=float, default=60, help="leave out the least needed runs after this (60)")
    add(
        "--results",
        type=Path,
        help="where runs are saved. If it exists, the workloads named are run again;"
        " if none is named, whatever is missing or has failed",
    )
    add("--report", action="store_true", help="run nothing, and use --results as it is")
    add("--smoke", action="store_true", help="tiny sizes, whose figures mean nothing")
    add("--input", type=Path, help="the lines for zstd (a system log)")
    add("--write", action="store_true", help="rewrite the tables and chart of docs/performance.md")
    words = sys.argv[1:]
    ours = words.index("--") if "--" in words else len(words)
    options = parser.parse_args(words[:ours], argparse.Namespace(flags=words[ours + 1 :]))
    named, is_saved = options.workloads, bool(options.results and options.results.exists())
    if unknown := {*named} - {*CASES} | {*options.brokers} - {*LABELS}:
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    if idle := [name for name in named if not {*CASES[name].brokers} & {*options.brokers}]:
        parser.error(f"none of --brokers runs {', '.join(idle)}")
    if options.rounds is None:
        options.rounds = 1 if options.smoke else 3
    if options.rounds < 1 or not options.minutes >= 1:
        parser.error("--rounds and --minutes must be at least 1")
    if options.report and (named or not is_saved):
        parser.error("--report takes --results that exist, and no workloads")
    if options.write and not is_saved and (named or {*options.brokers} != {*LABELS}):
        parser.error("--write replaces every table, so a part of the suite needs earlier --results")
    if options.flags and not (named and all(CASES[name].words for name in named)):
        parser.error("flags after -- are for named workloads of `millrun bench`")
    if options.input and not ("zstd" in (named or CASES) and options.input.is_file()):
        parser.error("--input names a file for the zstd workload")
    return options


def _compare(options: argparse.Namespace) -> None:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "millrun", "compare")
    path = options.results or cache / time.strftime("%Y%m%dT%H%M%SZ.json", time.gmtime())
    variant = " ".join(["--smoke"] * options.smoke + options.flags)
    new = Results(machine.describe(options.scratch), variant)
    results = Results.load(path) if path.exists() else new
    if options.write and results.variant:
        raise Failed(f"--write publishes the workloads as defined, not with {results.variant}")
    if not options.report:
        if (results.hardware, results.variant) != (new.hardware, new.variant):
            raise Failed(f"{path} was measured on other hardware, or with other flags")
        path.parent.mkdir(parents=True, exist_ok=True)
        results.save(path)
        print(f"Runs are saved in {path}", file=sys.stderr)
        _measure(options, results, path)
    if not results.runs:
        raise Failed("nothing has been run")
    print(*filter(None, page.regions(results, options.workloads).values()), sep="\n", end="")
    if options.write:
        page.write(ROOT / "docs/performance.md", results)
    if failed := [f"{run['name']} on {run['peer']}" for run in results.runs if "failed" in run]:
        raise Failed(f"failed: {', '.join(failed)}. {path} says why.")


def _measure(options: argparse.Namespace, results: Results, path: Path) -> None:
    if not shutil.which("fio"):
        raise Failed("fio measures the disk, and is not installed")
    planned = trials(options.workloads or list(CASES), options.brokers, options.rounds)
    millrun = script.binary(options)
    for peer in {trial.broker.partition("-")[0] for trial in planned} - {"millrun"}:
        installer = ROOT / f"benches/peers/{peer}-install"
        subprocess.run([installer], check=True, stdout=subprocess.DEVNULL)
    # One workload has a thousand connections.
    _, descriptors_max = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors_max, descriptors_max))

    pairs = {(trial.case.name, trial.broker) for trial in planned}
    again = {pair for pair in pairs if pair[0] in options.workloads or results.has_failed(*pair)}
    with (
        tempfile.TemporaryDirectory(prefix="millrun-compare-", dir=options.scratch) as scratch,
        closing(Runner(options, millrun, Path(scratch), results)) as runner,
    ):
        sit(runner, planned, again, path)
