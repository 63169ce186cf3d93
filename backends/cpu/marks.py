"""The attributes in which the schedule leaves its decisions for the emitter."""

from __future__ import annotations

from xdsl.dialects.builtin import ArrayAttr, IntAttr, StringAttr, UnitAttr
from xdsl.ir import Operation

from kcompile.dialects.sizes import Size
from kcompile.dialects.syntax import SizesAttr


def lanes(loop: Operation) -> int:
    """How many iterations run at once."""
    mark = loop.attributes.get("lanes")
    return mark.data if isinstance(mark, IntAttr) else 1


def set_lanes(loop: Operation, count: int) -> None:
    loop.attributes["lanes"] = IntAttr(count)


def is_for_each_lane(fold: Operation) -> bool:
    """Whether a fold inside a loop with lanes runs for one of them after another."""
    return "for_each_lane" in fold.attributes


def set_for_each_lane(fold: Operation) -> None:
    fold.attributes["for_each_lane"] = UnitAttr()


def sharing(op: Operation) -> str | None:
    """How threads share a loop.

    "static": one range each.  "dynamic": small ranges, on demand.
    "owner": each runs the iterations whose destination row it owns; the bound that gives the row has the mark too.
    """
    mark = op.attributes.get("threads")
    return mark.data if isinstance(mark, StringAttr) else None


def set_sharing(op: Operation, kind: str) -> None:
    op.attributes["threads"] = StringAttr(kind)


def targets(nest: Operation, kind: str) -> list[int]:
    """The results of a kind. "private": each thread has a copy.  "wide": the copies are in f64."""
    mark = nest.attributes.get(kind)
    return [target.data for target in mark] if isinstance(mark, ArrayAttr) else []


def set_targets(nest: Operation, kind: str, chosen: list[int]) -> None:
    if chosen:
        nest.attributes[kind] = ArrayAttr(map(IntAttr, sorted(chosen)))


def most_threads(kernel: Operation) -> Size:
    """How many threads the work can pay for."""
    mark = kernel.attributes.get("most_threads")
    return mark.data[0] if isinstance(mark, SizesAttr) else 1


def set_most_threads(kernel: Operation, count: Size) -> None:
    kernel.attributes["most_threads"] = SizesAttr((count,))


def is_long(kernel: Operation) -> bool:
    """Whether the kernel may run for more than a few microseconds."""
    return "brief" not in kernel.attributes


def set_brief(kernel: Operation) -> None:
    kernel.attributes["brief"] = UnitAttr()
