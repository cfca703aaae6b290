"""The headline ratios as an SVG bar chart, on a logarithmic scale."""

import math
from html import escape

import report

HEADLINES = {
    ("calls", "cpu"): "CPU for a stdio call",
    ("calls", "rate"): "Stdio calls a second",
    ("remote", "cpu 2026, JSON"): "CPU for a remote call",
    ("startup", "cold"): "Start with six servers",
    ("startup", "lazy"): "Lazy start",
    ("skills", "load"): "Loading 1,000 skills",
    ("skills", "edit"): "Seeing an edit to a skill",
    ("search", "rank"): "A search of 1,000 tools",
    ("programs", "server"): "A program of 50 calls",
    ("gateway", "stdio 2026-07-28"): "A gateway call",
    ("proxy", "cpu"): "Gateway CPU, against Rust",
}
WIDTH = 720
ROW = 26
TOP = 40
AXIS = 230
"""Where a lead of 1 is drawn."""
DECADE = 190


def svg(outcomes):
    leads = {}
    for outcome in outcomes:
        for figure in outcome.benchmark.figures:
            label = HEADLINES.get((outcome.benchmark.name, figure.key))
            if label and not outcome.failed and (lead := report.compare(outcome, figure).lead):
                # A benchmark that runs at two sizes has the smaller one first.
                leads.setdefault(label, lead)
    rows = [(label, leads[label]) for label in HEADLINES.values() if label in leads]
    bottom = TOP + ROW * len(rows)
    shapes = [
        f'<rect width="{WIDTH}" height="{bottom + 30}" fill="white"/>',
        _text(12, 22, "How many times better than the best peer (logarithmic scale)", 'font-weight="bold"'),
    ]
    for power in range(3):
        x = AXIS + DECADE * power
        shapes.append(f'<line x1="{x}" x2="{x}" y1="{TOP - 4}" y2="{bottom}" stroke="#ccc"/>')
        shapes.append(_text(x, bottom + 18, report.times(10**power), 'text-anchor="middle"'))
    for index, (label, lead) in enumerate(rows):
        y = TOP + ROW * index
        end = AXIS + round(DECADE * math.log10(lead))
        shapes.append(f'<rect x="{min(AXIS, end)}" y="{y}" width="{abs(end - AXIS)}" height="18" fill="#2f6fb3"/>')
        shapes.append(_text(12, y + 14, label))
        shapes.append(_text(max(AXIS, end) + 6, y + 14, report.times(lead)))
    attributes = f'width="{WIDTH}" height="{bottom + 30}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {attributes}>', *shapes, "</svg>\n"])


def _text(x, y, text, attributes=""):
    return f'<text x="{x}" y="{y}" {attributes}>{escape(text)}</text>'
