"""Draws each allocator's memory against its speed, a point for each trace."""

import math
from dataclasses import dataclass
from html import escape

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 760, 400, 70, 580, 40, 340
# Told apart by people who are colour-blind too.
COLOURS = ["#0072b2", "#d55e00", "#e69f00", "#009e73", "#cc79a7"]
WASTE_TICKS = [0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30]
TIME_TICKS = [20, 50, 100, 200, 500, 1000, 2000, 5000]


@dataclass(frozen=True)
class Figures:
    held_per_live: float
    warm_nanoseconds: float


def place(value: float, ticks: list[float] | list[int], start: int, end: int) -> float:
    share = math.log(max(value, ticks[0]) / ticks[0]) / math.log(ticks[-1] / ticks[0])
    return round(start + min(share, 1) * (end - start), 1)


def text(x: float, y: float, words: str, more: str = 'text-anchor="middle"') -> str:
    return f'<text x="{x}" y="{y}" {more}>{escape(words)}</text>'


def draw(results: dict[str, dict[str, Figures]], allocators: list[str]) -> str:
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}" '
        'font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="white"/>',
        text(LEFT, 22, "A point for each trace. Lower left is better.", 'font-weight="bold"'),
        text((LEFT + RIGHT) / 2, HEIGHT - 16, "memory held beyond the peak of live bytes"),
        text(
            -(TOP + BOTTOM) / 2,
            20,
            "ns an event, warm",
            'text-anchor="middle" transform="rotate(-90)"',
        ),
    ]
    for waste in WASTE_TICKS:
        x = place(waste, WASTE_TICKS, LEFT, RIGHT)
        parts += [
            f'<path d="M{x} {TOP}V{BOTTOM}" stroke="#ddd"/>',
            text(x, BOTTOM + 18, f"{waste * 100:g}%"),
        ]
    for time in TIME_TICKS:
        y = place(time, TIME_TICKS, BOTTOM, TOP)
        parts += [
            f'<path d="M{LEFT} {y}H{RIGHT}" stroke="#ddd"/>',
            text(LEFT - 8, y + 4, str(time), 'text-anchor="end"'),
        ]
    for row, (allocator, colour) in enumerate(zip(allocators, COLOURS, strict=False)):
        y = TOP + 12 + 24 * row
        parts += [
            f'<circle cx="{RIGHT + 24}" cy="{y}" r="6" fill="{colour}"/>',
            text(RIGHT + 36, y + 4, allocator, ""),
        ]
        for trace, each in results.items():
            if figures := each.get(allocator):
                x = place(figures.held_per_live - 1, WASTE_TICKS, LEFT, RIGHT)
                y = place(figures.warm_nanoseconds, TIME_TICKS, BOTTOM, TOP)
                parts.append(
                    f'<circle cx="{x}" cy="{y}" r="6" fill="{colour}" stroke="white">'
                    f"<title>{escape(trace)}</title></circle>"
                )
    return "\n".join([*parts, "</svg>\n"])
