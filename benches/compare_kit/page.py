"""Rewrites the marked regions of docs/performance.md, and draws its chart."""

import re
import statistics
from html import escape
from pathlib import Path

from . import targets
from .brokers import LABELS, Failed
from .cases import CASES
from .results import Results, per_cpu, rate
from .tables import TABLES

COLOURS = dict(zip(LABELS, ["#0b7285", "#868e96", "#c4c9cf", "#868e96", "#c4c9cf"], strict=True))
PANELS = {"Messages a second": rate, "Messages for each CPU-second of the broker": per_cpu}
LEFT, PANEL, BAR, ROW, GAP = 230, 350, 250, 18, 14


def regions(results: Results, names: list[str]) -> dict[str, str]:
    """The text of each, for the cases named and their bases; or for all."""
    wanted = {each for name in names or CASES for each in (name, CASES[name].base)}
    texts = {"hardware": _hardware(results)}
    for region, table in TABLES.items():
        shown = [name for name, case in CASES.items() if name in wanted and case.table == region]
        texts[region] = table.render(results, shown)
    return texts | {"targets": targets.render(results, names or list(CASES))}


def write(page: Path, results: Results) -> None:
    text = page.read_text()
    for name, content in regions(results, []).items():
        text = _replace(text, name, content or "Not measured.\n")
    page.with_suffix(".svg").write_text(_chart(results))
    page.write_text(text)


def write_region(page: Path, name: str, content: str) -> None:
    page.write_text(_replace(page.read_text(), name, content))


def _hardware(results: Results) -> str:
    disk = sorted({run["disk"] / 1e6 for run in results.runs})
    line = f"{results.hardware}. fio wrote {statistics.median(disk):,.0f} MB/s"
    line += f" ({disk[0]:,.0f} to {disk[-1]:,.0f})."
    if io := results.millrun.get("io"):
        line += f" Millrun's I/O path: {io}."
    commands = f"{len(results.sittings)} commands" if len(results.sittings) > 1 else "one command"
    line += f" Measured by {commands} in {sum(results.sittings) / 60:.1f} minutes"
    return f"{line}, with {results.variant}.\n" if results.variant else f"{line}.\n"


def _replace(text: str, name: str, content: str) -> str:
    found = re.search(f"<!-- {name} -->\n(.*?)<!-- /{name} -->", text, re.DOTALL)
    if not found:
        raise Failed(f"the page has lost its <!-- {name} --> and <!-- /{name} --> lines")
    return f"{text[: found.start(1)]}\n{content}\n{text[found.end(1) :]}"


def _chart(results: Results) -> str:
    """Workloads differ a hundredfold, so each has its own scale."""
    parts = [_text(LEFT + PANEL * n, 24, title, bold=True) for n, title in enumerate(PANELS)]
    y = 40
    for name in (name for name, case in CASES.items() if case.table in ("throughput", "queues")):
        rows = {
            peer: [results.median(name, peer, figure) or 0 for figure in PANELS.values()]
            for peer in LABELS
            if results.median(name, peer, rate)
        }
        if not rows:
            continue
        parts.append(_text(12, y + 12, name, bold=True))
        for peer, values in rows.items():
            parts.append(_text(110, y + 12, LABELS[peer]))
            fill = f'fill="{COLOURS[peer]}"'
            for index, value in enumerate(values):
                x = LEFT + PANEL * index
                width = BAR * value / max(other[index] or 1 for other in rows.values())
                parts.append(f'<rect x="{x}" y="{y}" width="{width:.0f}" height="15" {fill}/>')
                parts.append(_text(x + width + 6, y + 12, f"{value:,.0f}"))
            y += ROW
        y += GAP
    size = f'width="{LEFT + PANEL * len(PANELS)}" height="{y}"'
    font = 'font-family="sans-serif" font-size="12" fill="#212529"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>'
    return "\n".join([head, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"])


def _text(x: float, y: float, words: str, *, bold: bool = False) -> str:
    weight = "bold" if bold else "normal"
    return f'<text x="{x:.0f}" y="{y:.0f}" font-weight="{weight}">{escape(words)}</text>'
