"""One page that plots each module's error against its noise, step by step."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from html import escape

from everyrank._tools.parity.explanation import explain
from everyrank._tools.parity.noise import MARGIN
from everyrank._tools.parity.pieces import Phase
from everyrank._tools.parity.results import Agreement, Comparison, TensorResult

_STYLE = """
:root { color-scheme: light dark }
body { margin: 24px; font: 14px/1.4 system-ui, sans-serif }
pre { padding: 12px; white-space: pre-wrap; background: #8882 }
summary { cursor: pointer; font-weight: 600; margin-top: 8px }
svg { display: block }
"""
_LOWEST, _HIGHEST = -9, 1
"""The powers of ten at the ends of the axis."""
_DECADE, _ROW = 56, 16
_RED, _BLUE = "#d93025", "#3b82c4"


def plot_page(comparisons: Sequence[Comparison]) -> str:
    body = [
        "<p>A dot is a tensor's relative error, and a bar runs from its noise to its tolerance. "
        "An error of zero is at the left edge. "
        "An update's dot may lie past its bar by the rounding of the weights.</p>"
    ]
    for comparison in comparisons:
        body.append(f"<h2>{comparison.size} ranks</h2><pre>{escape(explain(comparison))}</pre>")
        steps = defaultdict(list)
        for result in comparison.results:
            if result.piece.phase is not Phase.START or result.agreement is not Agreement.AGREES:
                steps[result.piece.step].append(result)
        opened = next((result.piece.step for result in comparison.having(Agreement.DIFFERS)), 0)
        for step, results in steps.items():
            count = sum(result.agreement is Agreement.DIFFERS for result in results)
            tag = "details open" if step == opened else "details"
            body.append(
                f"<{tag}><summary>Step {step}: {count} of {len(results)} differ"
                f"</summary>{_plot(results)}</details>"
            )
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>Parity</title>'
        f"<style>{_STYLE}</style><h1>Parity with one process</h1>{''.join(body)}</html>\n"
    )


def _plot(results: Sequence[TensorResult]) -> str:
    labels = [f"{result.piece.phase.value:8} {result.piece.name}" for result in results]
    left, height = 7.3 * max(map(len, labels)) + 30, _ROW * (len(results) + 2)

    def x(value: float) -> float:
        power = min(max(math.log10(value) if value else _LOWEST, _LOWEST), _HIGHEST)
        return round(left + (power - _LOWEST) * _DECADE, 1)

    shapes = [
        f'<line x1="{x(10**power)}" x2="{x(10**power)}" y1="{_ROW}" y2="{height}" '
        'stroke="gray" opacity=".2"/>'
        f'<text x="{x(10**power)}" y="12" text-anchor="middle">1e{power}</text>'
        for power in range(_LOWEST, _HIGHEST + 1)
    ]
    for row, (label, result) in enumerate(zip(labels, results, strict=True), start=2):
        y = row * _ROW
        ink, dot = (_RED, _RED) if result.agreement is Agreement.DIFFERS else ("currentColor", _BLUE)
        if result.error is None or result.agreement is Agreement.UNMATCHED:
            marks = f'<text x="{left}" y="{y}">{escape(result.fact)}</text>'
        else:
            start, end = x(result.tolerance / MARGIN), x(result.tolerance)
            marks = (
                f"<title>error {result.error:.3g}, tolerance {result.tolerance:.3g}</title>"
                f'<rect x="{start}" y="{y - 8}" width="{end - start:.1f}" height="8" fill="#999"/>'
                f'<circle cx="{x(result.error)}" cy="{y - 4}" r="4" fill="{dot}"/>'
            )
        name = f'<text y="{y}" style="white-space: pre">{escape(label)}</text>'
        shapes.append(f'<g class="{result.agreement.name.lower()}" fill="{ink}">{name}{marks}</g>')
    look = 'font-family="monospace" font-size="12" fill="currentColor" role="img"'
    return f'<svg width="{x(math.inf) + 120}" height="{height}" {look}>{"".join(shapes)}</svg>'
