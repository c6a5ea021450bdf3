"""Each method's resilience against the intensity of each injection, as data and as SVG."""

from collections import defaultdict
from html import escape
from typing import NamedTuple

from covey.lab._study.figures import RESILIENCE
from covey.lab._study.folder import NOMINAL
from covey.lab._study.judging import Summary

_WIDTH, _HEIGHT, _GAP, _LEFT, _TOP = 60, 40, 6, 250, 120  # of a panel, and round the panels
_STYLE = (
    "text{font:11px sans-serif;fill:#222}rect{fill:#f1f3f5}"
    "polygon{fill:#2a68d6;opacity:.2}polyline{fill:none;stroke:#2a68d6;stroke-width:1.5}"
    "circle{fill:#2a68d6}"
)


class Point(NamedTuple):
    """Resilience at one intensity, with its 95% interval."""

    intensity: float
    mean: float
    low: float
    high: float


def curves(summary: Summary) -> dict[tuple[str, str, str], list[Point]]:
    """Return the curves by scale, method and injection. At intensity 0 there is no injection."""
    points = defaultdict(list)
    for row in summary.rows:
        mean, low, high = (row[f"{RESILIENCE}{end}"] for end in ("", "_low", "_high"))
        point = Point(row["intensity"], mean, *((mean, mean) if low is None else (low, high)))
        points[row["scale_id"], row["method_id"], row["injection_id"]].append(point)
    return {
        (scale, method, injection): sorted([*points.get((scale, method, NOMINAL), ()), *own])
        for (scale, method, injection), own in points.items()
        if injection != NOMINAL
    }


def curves_svg(summary: Summary) -> str:
    """Small charts on the same axes: a row for each method, a column for each injection."""
    found = curves(summary)
    injections = list(dict.fromkeys(injection for _, _, injection in found))
    every = [point for curve in found.values() for point in curve]
    strongest = max((point.intensity for point in every), default=0) or 1
    top = max([1, *(point.mean for point in every)])
    axes = f"intensity 0 to {strongest:g} across, and resilience 0 to {top:.0%} up"
    heading = f"Each panel: {axes}. Bands are 95% intervals." if found else "Nothing was injected."
    parts, y = [_text(8, 16, heading)], _TOP
    for column, injection in enumerate(injections):
        x, name = _LEFT + column * (_WIDTH + _GAP) + 20, injection.removeprefix("INJ-")
        slanted = f'transform="rotate(-30 {x} {y - 6})"'
        parts.append(_text(x, y - 6, name.removesuffix("-001"), slanted))
    for scale in summary.scales:
        if summary.scales[1:]:
            parts.append(_text(8, y + 14, scale, 'font-weight="bold"'))
            y += 22
        for each in summary.standings if found else ():
            name = each.method_id + " (upper bound)" * each.upper_bound
            parts.append(_text(_LEFT - 8, y + _HEIGHT // 2 + 4, name, 'text-anchor="end"'))
            for column, injection in enumerate(injections):
                if curve := found.get((scale, each.method_id, injection)):
                    place = f"translate({_LEFT + column * (_WIDTH + _GAP)} {y})"
                    parts.append(f'<g transform="{place}">{_panel(curve, strongest, top)}</g>')
            y += _HEIGHT + _GAP
    width = max(_LEFT + len(injections) * (_WIDTH + _GAP) + 120, 600)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{y}">'
        f'<style>{_STYLE}</style><path d="M0 0H{width}V{y}H0z" fill="#fff"/>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )


def _panel(curve: list[Point], strongest: float, top: float) -> str:
    def at(point: Point, value: float) -> str:
        x, y = _WIDTH * point.intensity / strongest, _HEIGHT * (1 - min(value / top, 1))
        return f"{x:.0f},{y:.1f}"

    band = [at(p, p.high) for p in curve] + [at(p, p.low) for p in reversed(curve)]
    line = [at(point, point.mean) for point in curve]
    last_x, last_y = line[-1].split(",")
    return (
        f'<rect width="{_WIDTH}" height="{_HEIGHT}"/><polygon points="{" ".join(band)}"/>'
        f'<polyline points="{" ".join(line)}"/><circle cx="{last_x}" cy="{last_y}" r="1.5"/>'
    )


def _text(x: int, y: int, words: str, attributes: str = "") -> str:
    printable = "".join(letter if letter.isprintable() else " " for letter in words)
    return f'<text x="{x}" y="{y}" {attributes}>{escape(printable)}</text>'
