"""What the benchmark scripts share: their flags, their binary, and how they end."""

import argparse
import json
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .brokers import ROOT, Broker, Failed


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    made.add_argument("--binary", type=Path, help="a millrun to use instead of building one")
    made.add_argument(
        "--scratch", type=Path, default=Path("/var/tmp"), help="where the data goes (/var/tmp)"
    )
    return made


def run(work: Callable[[argparse.Namespace], None], options: argparse.Namespace) -> int:
    """The exit status. Signals unwind `work`, so that it removes its brokers and their data."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        work(options)
    except (Failed, OSError, subprocess.SubprocessError) as error:
        print(f"{Path(sys.argv[0]).name}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


@contextmanager
def load(millrun: Path, broker: Broker, flags: str) -> Iterator[subprocess.Popen[bytes]]:
    """`millrun bench` in the background. It leaves its topic, and prints its report to a pipe."""
    command = [str(millrun), "bench", "--json", "--keep", "--warmup=0s", "--kafka", broker.address]
    with subprocess.Popen(command + flags.split(), stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


def build() -> Path:
    command = [
        "cargo",
        "build",
        "--release",
        "--package=millrun",
        "--message-format=json-render-diagnostics",
    ]
    messages = map(json.loads, subprocess.check_output(command, cwd=ROOT).splitlines())
    return next(Path(message["executable"]) for message in messages if message.get("executable"))
