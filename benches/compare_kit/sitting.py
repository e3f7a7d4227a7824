"""Works through the trials within a time limit. One that fails is recorded, and the rest go on."""

import subprocess
import sys
import time
from pathlib import Path

from . import machine, script
from .brokers import Failed
from .cases import Trial
from .results import Results, Run, rate
from .runner import Runner

RUN_SECONDS_MAX = 150
UNTRIED_SECONDS = 20
"""The guess for a trial's first round."""
CLOSING_SECONDS = 10
DISK_AGE_SECONDS_MAX = 240


def sit(runner: Runner, trials: list[Trial], again: set[tuple[str, str]], path: Path) -> None:
    """Runs the trials that have no result, and replaces the results of the pairs in `again`."""
    results, began = runner.results, time.monotonic()
    deadline = began + 60 * runner.options.minutes - CLOSING_SECONDS
    disk, disk_expiry, left_out = 0.0, began, 0
    results.sittings.append(0)
    for trial in trials:
        key = (trial.case.name, trial.broker)
        is_done = any(run["round"] == trial.round or "failed" in run for run in results.of(*key))
        if is_done and key not in again:
            continue
        if time.monotonic() + _expected_seconds(results, trial) > deadline:
            left_out += 1
            continue
        if time.monotonic() >= disk_expiry:
            disk = machine.disk_bytes_per_second(runner.scratch, small=runner.options.smoke)
            disk_expiry = time.monotonic() + DISK_AGE_SECONDS_MAX
        if not (run := _attempt(runner, trial, deadline)):
            left_out += 1
            continue
        if key in again:
            again.remove(key)
            results.runs = [old for old in results.runs if (old["name"], old["peer"]) != key]
        results.runs.append(run | {"disk": disk})
        results.sittings[-1] = time.monotonic() - began
        results.save(path)
        _announce(run, results.sittings[-1])
    if not results.sittings[-1]:
        results.sittings.pop()
    if left_out:
        print(f"There was no time for {left_out} runs. --results adds them.", file=sys.stderr)


def _expected_seconds(results: Results, trial: Trial) -> float:
    is_slow = trial.broker in trial.case.slow
    runs = results.of(trial.case.base if is_slow else trial.case.name, trial.broker)
    return (10 if is_slow else 1) * (float(runs[-1]["took"]) if runs else UNTRIED_SECONDS)


def _attempt(runner: Runner, trial: Trial, deadline: float) -> Run | None:
    """None if the deadline cut it short."""
    began = time.monotonic()
    allowed = RUN_SECONDS_MAX * (10 if trial.broker in trial.case.slow else 1)
    try:
        with script.within(min(allowed, deadline - began)):
            run = runner.run(trial)
    except script.Late as late:
        if deadline - began < allowed:
            return None
        run = {"failed": str(late)}
    except (Failed, OSError, ValueError, subprocess.SubprocessError) as error:
        run = {"failed": str(error)}
    took = time.monotonic() - began
    return run | {"name": trial.case.name, "peer": trial.broker, "round": trial.round, "took": took}


def _announce(run: Run, elapsed: float) -> None:
    outcome = f"{speed:,.0f}/s" if (speed := rate(run)) else "done"
    if "failed" in run:
        outcome = f"FAILED: {run['failed']}"
    clock = time.strftime("%M:%S", time.gmtime(elapsed))
    what = f"round {run['round']}, {run['name']} on {run['peer']}, {run['took']:.0f} s"
    print(f"{clock} {what}: {outcome}", file=sys.stderr)
