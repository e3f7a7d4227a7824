"""Rewrites the marked regions of docs/performance.md, and draws its chart."""

import re
from html import escape
from pathlib import Path

from .brokers import LABELS, Failed
from .tables import PER_CPU, RATE, TABLES, THROUGHPUT, Rows, Run, is_queue, number, parse

COLOURS = {
    LABELS["millrun"]: "#0b7285",
    LABELS["kafka"]: "#868e96",
    LABELS["kafka-sync"]: "#c4c9cf",
}
PANELS = {RATE: "Messages a second", PER_CPU: "Messages for each CPU-second of the broker"}
LEFT, PANEL, BAR, ROW, GAP = 190, 350, 250, 18, 14


def write(page: Path, hardware: str, runs: list[Run]) -> None:
    text = page.read_text()
    for region in {"queues-hardware" if is_queue(run) else "hardware" for run in runs}:
        text = _replace(text, region, hardware + "\n")
    for table in TABLES:
        rows = parse(_region(text, table.region)[1]) | table.rows(runs)
        text = _replace(text, table.region, table.render(rows))
        if table is THROUGHPUT and rows:
            chart = page.with_suffix(".svg")
            chart.write_text(_chart(rows))
            text = _replace(text, "chart", f"![The table's rates, as bars]({chart.name})\n")
    page.write_text(text)


def write_region(page: Path, name: str, content: str) -> None:
    page.write_text(_replace(page.read_text(), name, content))


def _region(text: str, name: str) -> re.Match[str]:
    found = re.search(f"<!-- {name} -->\n(.*?)<!-- /{name} -->", text, re.DOTALL)
    if not found:
        raise Failed(f"the page has lost its <!-- {name} --> and <!-- /{name} --> lines")
    return found


def _replace(text: str, name: str, content: str) -> str:
    start, end = _region(text, name).span(1)
    return f"{text[:start]}\n{content}\n{text[end:]}"


def _chart(rows: Rows) -> str:
    """Workloads differ a hundredfold, so each has its own scale."""
    parts = [
        _text(LEFT + PANEL * index, 24, title, bold=True)
        for index, title in enumerate(PANELS.values())
    ]
    y = 40
    for workload in dict.fromkeys(workload for workload, _ in rows):
        brokers = {
            broker: rows[workload, broker] for broker in COLOURS if (workload, broker) in rows
        }
        parts.append(_text(12, y + 12, workload, bold=True))
        for broker, cells in brokers.items():
            parts.append(_text(90, y + 12, broker))
            fill = f'fill="{COLOURS[broker]}"'
            for index, heading in enumerate(PANELS):
                value, x = number(cells[heading]) or 0, LEFT + PANEL * index
                width = BAR * value / max(number(other[heading]) or 1 for other in brokers.values())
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
