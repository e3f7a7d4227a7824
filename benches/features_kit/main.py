"""Time each feature through the interface that users call, at a size and at ten times that size.

examples:
  benches/features --results features.json --write     everything, into docs/performance.md
  benches/features ttl 'console-*'                     some cases
  benches/features --smoke                             tiny sizes, to see that it all works
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import asdict
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from compare_kit import machine, page, script
from compare_kit.brokers import Failed
from compare_kit.tables import markdown

from harness.process import ROOT

from . import loads, queues, topics
from .trial import Case, Trial

CASES = {case.name: case for case in [*topics.CASES, *loads.CASES, *queues.CASES]}
SCALES = (1, 10)
TRIAL_SECONDS_MAX, CLEANUP_SECONDS = 45, 5
HEADINGS = ["Case", "Size", "Unit", "Wall, s", "Units/s"]
HEADINGS += ["Broker CPU, µs/unit", "Growth", "Client CPU, µs/unit", "Client's growth"]

Result = dict[str, Any]
"""A `size`, and either the fields of a `Measure` or why it `failed`."""


def attempt(case: Case, size: int, seconds: float, options: argparse.Namespace) -> Result:
    if seconds <= 0:
        return {"size": size, "failed": "--minutes had run out"}
    try:
        with ExitStack() as stack:
            directory = tempfile.TemporaryDirectory(prefix="millrun-features-", dir=options.scratch)
            trial = Trial(options.binary, Path(stack.enter_context(directory)), size, stack)
            with script.within(seconds):
                case.work(trial)
        assert trial.measure, "the case timed nothing"
    except Exception as error:  # Each client has its own, and none may stop the other cases.
        return {"size": size, "failed": f"{type(error).__name__}: {error}"}
    return {"size": size, **asdict(trial.measure)}


def cost(result: Result, field: str) -> float | None:
    """Microseconds for each unit."""
    return result[field] * 1e6 / result["units"] if result.get(field) else None


def row(case: Case, result: Result, smaller: Result) -> list[str]:
    cells = [case.name, f"{result['size']:,} {case.noun}s", case.unit or case.noun]
    if "failed" in result:
        return [*cells, "**failed**", *[""] * (len(HEADINGS) - len(cells) - 1)]
    cells += [f"{result['seconds']:.3f}", f"{result['units'] / result['seconds']:,.0f}"]
    for field in ("broker_seconds", "client_seconds"):
        now, before = cost(result, field), cost(smaller, field)
        cells += [f"{now:,.3f}" if now else "", f"{now / before:.2f}x" if now and before else ""]
    return cells


def table(results: dict[str, list[Result]], names: list[str]) -> str:
    rows = [
        row(CASES[name], result, smaller)
        for name in names
        for smaller, result in zip([{}, *results[name]], results[name], strict=False)
    ]
    return markdown(HEADINGS, rows)


def load(options: argparse.Namespace) -> dict[str, Any]:
    """What `--results` holds already, so that some cases can be run again and the rest kept."""
    setting = {"hardware": machine.describe(options.scratch), "smoke": options.smoke}
    if not (options.results and options.results.exists()):
        return setting | {"cases": {}}
    try:
        saved: dict[str, Any] = json.loads(options.results.read_bytes())
        if isinstance(saved["cases"], dict) and setting.items() <= saved.items():
            return saved
    except (ValueError, KeyError, TypeError) as error:
        raise Failed(f"{options.results} is not a file of this command's results") from error
    raise Failed(f"{options.results} is from another machine, or differs in --smoke")


def measure(options: argparse.Namespace) -> None:
    saved = load(options)
    results: dict[str, list[Result]] = saved["cases"]
    chosen = [name for name in CASES if any(fnmatch(name, each) for each in options.cases)]
    if not options.report:
        options.binary = script.binary(options)
        if any(name.startswith("java") for name in chosen):
            subprocess.check_output([ROOT / "benches/peers/kafka-install"])
    began = time.monotonic()
    deadline = began + options.minutes * 60 - CLEANUP_SECONDS
    for name in [] if options.report else chosen:
        case, results[name] = CASES[name], []
        for scale in SCALES:
            size, now = (case.smoke_size if options.smoke else case.size) * scale, time.monotonic()
            result = attempt(case, size, min(TRIAL_SECONDS_MAX, deadline - now), options)
            outcome = result.get("failed", f"{time.monotonic() - now:.1f} s")
            print(f"[{now - began:3.0f} s] {name} at {size:,}: {outcome}", file=sys.stderr)
            results[name].append(result)
            if options.results:
                script.save(options.results, saved)
    shown = [name for name in chosen if name in results]
    print(table(results, shown), end="")
    if options.write:
        everything = table(results, [name for name in CASES if name in results])
        content = f"{saved['hardware']}. One run of each.\n\n{everything}"
        page.write_region(ROOT / "docs/performance.md", "features", content)
    if failed := [name for name in shown if any("failed" in each for each in results[name])]:
        raise Failed(f"these failed: {' '.join(failed)}")


def main() -> int:
    parser = script.parser(__doc__)
    add = parser.add_argument
    add("cases", nargs="*", default=["*"], metavar="CASE", help=f"or a glob: {', '.join(CASES)}")
    add("--results", type=Path, metavar="FILE", help="keep results here, beside those that it has")
    add("--report", action="store_true", help="run nothing, and show what --results has")
    add("--write", action="store_true", help="update docs/performance.md")
    add("--smoke", action="store_true", help="tiny sizes, whose figures mean nothing")
    add("--minutes", type=float, default=4, help="what has not ended by then fails (4)")
    options = parser.parse_args()
    for pattern in options.cases:
        if not any(fnmatch(name, pattern) for name in CASES):
            parser.error(f"no case is called {pattern}; --help lists them")
    if options.write and options.smoke:
        parser.error("--write publishes the sizes as defined, so takes no --smoke")
    if options.report and not (options.results and options.results.exists()):
        parser.error("--report needs --results with a file that exists")
    return script.run(measure, options)
