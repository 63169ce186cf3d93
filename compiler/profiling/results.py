"""What `profile` gives. The attributes of both classes are public."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from kcompile.errors import Line
from kcompile.runtime.probes import brief
from kcompile.timing import duration

KINDS = {"kernel": "kernels", "library": "library calls", "eager": "eager regions", "host": "the host"}
_BRIEF = 10e-6  # A step this short is mostly the cost of starting it.
_FAR = 0.15  # A step that reaches less than this share of both peaks is held up by something else.
_PRINTED_ROWS, _PRINTED_WIDTH = 12, 48


@dataclass(frozen=True)
class Row:
    kind: str  # a key of KINDS
    name: str
    seconds: float  # in one call of the function, all its `calls` together
    is_backward: bool = False
    calls: int = 1
    lines: list[Line] = field(default_factory=list)
    modules: list[str] = field(default_factory=list)
    bandwidth: float | None = None  # as a share of a large copy's
    arithmetic: float | None = None  # as a share of a large matrix product's

    @property
    def limit(self) -> str | None:
        """What holds the step back: "memory", "arithmetic", "launch" or "other"."""
        if self.bandwidth is None or self.arithmetic is None:
            return None
        if self.seconds < _BRIEF * self.calls:
            return "launch"
        if max(self.bandwidth, self.arithmetic) < _FAR:
            return "other"
        return "memory" if self.bandwidth >= self.arithmetic else "arithmetic"


@dataclass(frozen=True, repr=False)
class Profile:
    name: str
    rows: list[Row]  # slowest first
    seconds: float
    eager_seconds: float | None  # None for scalar code, which has no eager form
    machine: str

    @property
    def headline(self) -> str:
        passes = "forward and backward" if any(row.is_backward for row in self.rows) else "forward"
        text = f"{self.name}, {passes}, on {self.machine}: {duration(self.seconds)}"
        if self.eager_seconds is None:
            return text
        return f"{text}, and {duration(self.eager_seconds)} in eager ({self.eager_seconds / self.seconds:.2f}x as fast)"

    def share(self, rows: Sequence[Row]) -> float:
        """Of the time of all rows."""
        return sum(row.seconds for row in rows) / sum(row.seconds for row in self.rows)

    def table(self, rows: int | None = None) -> str:
        """The slowest rows as text, or all of them."""
        groups = {words: [row for row in self.rows if row.kind == kind] for kind, words in KINDS.items()}
        shares = ", ".join(f"{self.share(group):.0%} in {words}" for words, group in groups.items() if group)
        shown, rest = self.rows[:rows], self.rows[len(self.rows[:rows]) :]
        cells = [["time", "share", "pass", "kind", "name", "limit"], *map(self._cells, shown)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        layout = "  ".join(f"{{:{side}{width}}}" for side, width in zip(">><<<<", widths, strict=True))
        lines, indent = [layout.format(*cells[0]).rstrip()], " " * (widths[0] + widths[1] + 6)
        for row, its_cells in zip(shown, cells[1:], strict=True):
            lines.append(layout.format(*its_cells).rstrip())
            lines += [indent + _where(row)] if row.lines else []
        if rest:
            total = duration(sum(row.seconds for row in rest))
            lines.append(
                f"{total} ({self.share(rest):.0%}) in {len(rest)} more rows: see .table(), or the page of --report"
            )
        return "\n".join([self.headline, shares, "", *lines])

    def _cells(self, row: Row) -> list[str]:
        reached = {"memory": row.bandwidth, "arithmetic": row.arithmetic}.get(row.limit or "")
        return [
            duration(row.seconds),
            f"{self.share([row]):.0%}",
            "backward" if row.is_backward else "forward",
            row.kind,
            _clipped(row.name) + (f" x{row.calls}" if row.calls != 1 else ""),
            (row.limit or "") + ("" if reached is None else f" {reached:.0%}"),
        ]

    def __repr__(self) -> str:
        return self.table(_PRINTED_ROWS)


def _where(row: Row) -> str:
    return _clipped(brief(row.lines)) + (f"  in {_clipped(', '.join(row.modules))}" if row.modules else "")


def _clipped(text: str) -> str:
    text = "".join(character if character.isprintable() else "?" for character in text)
    return text if len(text) <= _PRINTED_WIDTH else f"{text[: _PRINTED_WIDTH - 3]}..."
