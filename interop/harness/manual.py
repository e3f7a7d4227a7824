"""Runs the shell blocks of a page under docs/ as they stand."""

import re
import shlex
from pathlib import Path

from harness.process import KAFKA_TOOL, ROOT, Process, run


class Manual:
    """A reader of one page, with a home directory, some variables, and Kafka's scripts."""

    def __init__(self, page: str, home: Path, **variables: str) -> None:
        self.text, self.home = (ROOT / "docs" / page).read_text(), home
        self.variables = variables

    def block(self, heading: str, language: str = "sh") -> str:
        """The first block in that language after the heading."""
        pattern = rf"^#+ {re.escape(heading)}\n.*?^```{language}\n(.*?)^```"
        found = re.search(pattern, self.text, re.MULTILINE | re.DOTALL)
        assert found, f"the page has no block under {heading}"
        return found[1]

    def command(self, heading: str, prefix: str = "") -> list[str]:
        block, home = self.block(heading), shlex.quote(str(self.home))
        lines = ["set -euo pipefail", f"cd {home}", f'curl() {{ HOME={home} command curl "$@"; }}']
        lines += [f"export {name}={shlex.quote(value)}" for name, value in self.variables.items()]
        for script in set(re.findall(r"[a-z-]+\.sh\b", block)):
            tool = [str(KAFKA_TOOL), script.removeprefix("kafka-").removesuffix(".sh")]
            lines.append(f'{script}() {{ {prefix}{shlex.join(tool)} "$@"; }}')
        return ["bash", "-c", "\n".join([*lines, block])]

    def run(self, heading: str) -> str:
        return run(*self.command(heading))

    def start(self, heading: str) -> Process:
        """For a block that is one of Kafka's scripts, which the process then becomes."""
        return Process(self.command(heading, prefix="exec "))
