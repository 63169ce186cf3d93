"""`if` on a value that comes from data: both arms are traced, and all that they change is merged."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kcompile.python import paths
from kcompile.python.frames import Frame
from kcompile.python.session import session
from kcompile.python.state import ABSENT, Slot, Snapshot, Unmergeable, combine, transform
from kcompile.trace import private, regions
from kcompile.trace.blocks import Block
from kcompile.trace.graph import Meta
from kcompile.trace.recorder import active, requires_grad
from kcompile.trace.storages import Scope, Storage
from kcompile.trace.symbols import NUMBERS, is_unbacked, kind_of


@dataclass
class _Arm:
    scope: Scope
    changes: dict[Slot, Any]
    results: list[Any]
    ends: list[int]  # where its paths are waiting


@dataclass(frozen=True)
class _Result:
    position: int


def branch(
    condition: Any,
    then: Callable[[], None],
    otherwise: Callable[[], None],
    frame: Frame,
    tests: set[Any],
    check: Callable[[Any, BaseException], None],
) -> None:
    """The program runs the arm that `condition` chooses. `check` has it raise an error unless a condition holds.

    `tests` are the lines that have led here. Where merging is not exact, the next attempt forks at them.
    """
    before, arms = paths.snapshot(frame), []
    for function, other, avoided in ((then, otherwise, False), (otherwise, then, True)):
        try:
            arms.append(_trace(function, before))
        except Exception as error:
            if error is not session().raised:
                raise
            # An arm that ends in `raise` is a check, and what follows it is the other arm.
            if any(not slot.variable and slot.holder in session().world.written for slot in before.undo()[0]):
                raise active().refusal("a branch on tensor values changes outer state, and then raises") from None
            check(condition if avoided else paths.negated(condition), error)
            return other()
    with active().at(active().line()):
        return _Join(condition, arms, before, tests).run()


def _trace(function: Callable[[], None], before: Snapshot) -> _Arm:
    recorder = active()
    with recorder.inside(Scope(recorder.scope)) as scope:
        function()
    ends = list(paths.waiting(before.frame))
    changes, resized = before.undo()
    if resized:
        raise recorder.refusal(
            "a branch on tensor values changes the length of a list or set",
            "Assign a variable in both arms, and append it after the branch.",
        )
    outside = {slot: transform(item, scope.outer_of, paths.opens) for slot, item in changes.items()}
    return _Arm(scope, outside, [], ends)


class _Join:
    def __init__(self, condition: Any, arms: list[_Arm], before: Snapshot, tests: set[Any]) -> None:
        self.condition, self.arms, self.before = condition, arms, before
        self.recorder, self.tests = active(), tests

    def run(self) -> None:
        merged: dict[Slot, Any] = {}
        for slot in self.arms[0].changes | self.arms[1].changes:
            count = len(self.arms[0].results)
            try:
                merged[slot] = self._merge(slot)
            except Unmergeable as reason:
                for arm in self.arms:
                    del arm.results[count:]
                paths.give_up_on(slot, reason)
        results = self._emit()
        for slot, template in merged.items():
            value = transform(template, lambda x: results[x.position] if isinstance(x, _Result) else x, paths.opens)
            paths.assign(slot, value)

    def _merge(self, slot: Slot) -> Any:
        values = [arm.changes[slot] if slot in arm.changes else self.before.before(slot) for arm in self.arms]
        if paths.is_flag(slot):
            values = [False if value is ABSENT else value for value in values]
            if {type(value) for value in values} == {bool} and values[0] != values[1]:
                return self.condition if values[0] else paths.negated(self.condition)
            if values[0] is values[1] is False and self.before.before(slot) is ABSENT:
                return ABSENT  # Its path is over. Kept, the flag would be merged again by each branch around this one.
        is_read = [paths.is_read(slot, self.before.frame, arm.ends) for arm in self.arms]
        if not any(is_read):
            return ABSENT
        if not all(is_read):
            side = is_read.index(False)
            return transform(values[1 - side], partial(self._one_sided, missing=side), paths.opens)
        if values[0] is not values[1] and self.before.reaches(
            id(item) for item in values if type(item) in (list, dict)
        ):
            session().assumed_at |= self.tests  # merging makes a third container, which other names would not see
        return combine(values[0], values[1], partial(self._both_sided, is_test=paths.is_flag(slot)), paths.opens)

    def _one_sided(self, leaf: Any, missing: int) -> Any:
        scope = self.arms[1 - missing].scope
        if not (self.recorder.belongs_to(leaf, scope) if isinstance(leaf, Tensor) else is_unbacked(leaf)):
            return leaf
        with self.recorder.inside(self.arms[missing].scope):
            filler = regions.placeholder(leaf, scope.definitions.keys())
        return self._result(*((filler, leaf) if missing == 0 else (leaf, filler)))

    def _both_sided(self, *pair: Any, is_test: bool) -> _Result:
        """Merged tests stay tensors, which `vmap` can batch."""
        tensors = [Meta.of(item) for item in pair if isinstance(item, Tensor)]
        numbers = [item for item in pair if isinstance(item, NUMBERS)]
        if numbers and not is_test and len(set(map(kind_of, pair))) > 1 and not self.recorder.is_per_sample:
            session().assumed_at |= self.tests  # merging gives one type to both
        if len(tensors) == 2:
            paths.check_alike(tensors[0], tensors[1], sizes_may_differ=True)
        elif len(numbers) == 2:
            if not (isinstance(self.condition, Tensor) and (is_test or self.recorder.is_per_sample)):
                return self._result(*pair)
            tensors = [paths.per_sample(self.condition, *numbers)]
        elif not (tensors and numbers and not tensors[0].shape and paths.fits(numbers[0], tensors[0])):
            raise Unmergeable(f"{paths.describe(pair[0])} on one path and {paths.describe(pair[1])} on another")
        converted = []
        for arm, item in zip(self.arms, pair, strict=True):
            with self.recorder.inside(arm.scope):
                converted.append(item if isinstance(item, Tensor) else paths.as_tensor(item, tensors[0]))
        return self._result(*converted)

    def _result(self, *pair: Any) -> _Result:
        for item in pair:
            paths.check_plain(item)
        for arm, item in zip(self.arms, pair, strict=True):
            with self.recorder.inside(arm.scope):
                arm.results.append(self.recorder.adopt(item) if isinstance(item, Tensor) else item)
        return _Result(len(self.arms[0].results) - 1)

    def _identities(self, position: int) -> list[tuple[_Result, Tensor]]:
        """Adds a result for each outer tensor that this one may be: whether it is. Most of them end up unused."""
        found: dict[int, tuple[Tensor, list[Any]]] = {}
        for side, arm in enumerate(self.arms):
            for condition, origin in session().origins(arm.results[position]):
                if (outer := arm.scope.outer_of(origin)) is not origin:
                    found.setdefault(id(outer), (outer, [False, False]))[1][side] |= condition
        return [(self._result(*conditions), outer) for outer, conditions in found.values()]

    def _emit(self) -> list[Any]:
        scopes, count = [arm.scope for arm in self.arms], len(self.arms[0].results)
        identities = [self._identities(position) for position in range(count)]
        extent, written = len(self.arms[0].results), paths.written(scopes)
        operands = list({id(entry.outer): entry.outer for s in scopes for entry in s.adopted.values()}.values())
        blocks = []
        for arm in self.arms:
            with self.recorder.inside(arm.scope):
                for operand in operands:
                    self.recorder.adopt(operand)  # type: ignore[arg-type]
            parameters = [arm.scope.adopted[id(operand)] for operand in operands]
            blocks.append(Block.close(arm.scope, parameters, [*arm.results, *written]))
        with torch.set_grad_enabled(torch.is_grad_enabled() or any(map(_has_history, self.arms))):
            results = regions.Branch(*blocks)(self.condition, operands)
        for outer, final in zip(written, results[extent:], strict=True):
            paths.write_back(outer, final, scopes)
        for result, pairs in zip(results, identities, strict=False):
            session().identities[id(result)] = result, [(results[flag.position], outer) for flag, outer in pairs]
        paths.link_aliases(results[:count], self._sources)
        for position, result in enumerate(results[:count]):
            if isinstance(result, Tensor) and paths.storage_of(result).possible_aliases:
                session().aliasing_at |= self.tests
                paths.storage_of(result).may_be_a_view = any(_may_be_a_view(arm.results[position]) for arm in self.arms)
            if isinstance(result, Tensor) and len({requires_grad(arm.results[position]) for arm in self.arms}) > 1:
                session().partly_on_tape[private.port_of(result)] = set(self.tests)
        return results

    def _sources(self, position: int) -> list[Storage]:
        return [source for arm in self.arms for source in paths.sources_of(arm.results[position], arm.scope)]


def _may_be_a_view(tensor: Tensor) -> bool:
    return paths.storage_of(tensor).may_be_a_view or paths.storage_of(tensor).root is not tensor


def _has_history(arm: _Arm) -> bool:
    """Under `no_grad`, an arm may still hand on a tensor that has a gradient."""
    return any(isinstance(item, Tensor) and requires_grad(item) for item in arm.results)
