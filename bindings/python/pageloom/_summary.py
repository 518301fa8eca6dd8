"""`pageloom.summary()`: memory use by device, library, tag and pool."""

import html
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from . import _native, torch
from ._libraries import TENANTS
from ._process import is_for_xpu
from ._resources import Allocator

# The keys are the C header's `pageloom_pool_kind` values.
_POOLS = {0: "ordinary blocks", 1: "graphs and fixed pools", 7: "pools with their own allocator"}
_HEADINGS = "", "live", "held", ""


@dataclass(frozen=True, kw_only=True)
class SummaryRow:
    """One row of a `Summary`. `group` is "device", "library", "tag" or "pool".

    Libraries share pages, so a library's `held_bytes` is `None`.
    """

    device: int
    group: str
    name: str
    live_bytes: int
    held_bytes: int | None = None
    sleeping_bytes: int = 0
    live_host_bytes: int = 0

    def _cells(self) -> tuple[str, str, str, str]:
        # A tag's name can be any text, so `repr` escapes terminal control characters.
        name = f"tag {self.name!r}" if self.group == "tag" else self.name
        parts = (self.sleeping_bytes, "asleep"), (self.live_host_bytes, "on the host")
        remark = ", ".join(f"{_size(count)} {where}" for count, where in parts if count)
        held = "" if self.held_bytes is None else _size(self.held_bytes)
        return name, _size(self.live_bytes), held, remark


@dataclass(frozen=True)
class Summary:
    """The result of `summary()`. It prints as a table, in a terminal and in a notebook."""

    rows: tuple[SummaryRow, ...]

    def _lines(self) -> Iterator[tuple[bool, tuple[str, ...]]]:
        """For each line, whether it is a device's first line, and its cells."""
        heading = ""
        for row in self.rows:
            name, *figures = row._cells()
            part = {"device": "", "library": "by library"}.get(row.group, "by tag and pool")
            yield not part, (part if part != heading else "", name, *figures)
            heading = part

    def __repr__(self) -> str:
        if not self.rows:
            return "Pageloom has not used a device yet"
        lines = [("", *_HEADINGS), *(cells for _, cells in self._lines())]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join(
            "  ".join(map("{:{}{}}".format, line, "<<>><", widths)).rstrip() for line in lines
        )

    def _repr_html_(self) -> str:
        def line(is_heading: bool, cells: tuple[str, ...]) -> str:
            tag, sides = "th" if is_heading else "td", ("left", "left", "right", "right", "left")
            cell = f'<{tag} style="text-align: {{}}; white-space: nowrap">{{}}</{tag}>'
            return f"<tr>{''.join(map(cell.format, sides, map(html.escape, cells)))}</tr>"

        if not self.rows:
            return f"<p>{self!r}</p>"
        lines = [(True, ("", *_HEADINGS)), *self._lines()]
        return f"<table>{''.join(line(*each) for each in lines)}</table>"


def summary() -> Summary:
    """The live and held bytes of each device in use, by library, and by tag and pool."""
    sums: dict[int, dict[tuple[str, str], list[int]]] = defaultdict(dict)
    for device, kind, tag, counts in _native.usage():
        key = ("pool", _POOLS[kind]) if tag is None else ("tag", tag)
        before = sums[device].get(key, [0] * len(counts))
        sums[device][key] = [a + b for a, b in zip(before, counts, strict=True)]
    return Summary(tuple(row for device in sums for row in _rows(device, sums[device])))


def _rows(device: int, sums: dict[tuple[str, str], list[int]]) -> Iterator[SummaryRow]:
    now = Allocator(device).stats()

    def row(group: str, name: str, counts: list[int]) -> SummaryRow:
        fields = "live_bytes", "held_bytes", "sleeping_bytes", "live_host_bytes"
        figures = dict(zip(fields, counts, strict=False))
        return SummaryRow(device=device, group=group, name=name, **figures)

    totals = [now.live_bytes, now.held_bytes, now.sleeping_bytes, now.live_host_bytes]
    yield row("device", f"device {device}, cap {_size(now.cap_bytes)}", totals)

    live = {
        name: it.account.live_bytes for (name, on), it in TENANTS.copy().items() if on == device
    }
    if torch.is_installed():
        framework = sys.modules["torch"]
        stats = (framework.xpu if is_for_xpu(framework) else framework.cuda).memory_stats(device)
        live = {"PyTorch": stats.get("requested_bytes.all.current", 0), **live}
    # The rest includes the free part of custom pools, since Pageloom counts their whole chunks as
    # live.
    if (others := now.live_bytes - sum(live.values())) > 0:
        live["others"] = others
    yield from (row("library", name, [count]) for name, count in live.items())

    yield from (row(*key, counts) for key, counts in sorted(sums.items(), key=lambda it: -it[1][0]))
    if (held := now.held_bytes - sum(counts[1] for counts in sums.values())) > 0:
        rest = now.live_bytes - sum(counts[0] for counts in sums.values())
        yield row("pool", "whole blocks and buffers", [min(max(rest, 0), held), held])


def _size(count: int) -> str:
    for unit, name in [(1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")]:
        if count >= unit:
            return f"{count / unit:.1f} {name}"
    return f"{count} B"
