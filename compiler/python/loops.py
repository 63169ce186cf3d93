"""Loops that stay loops. The body is traced until it is clear which variables it carries, and with which types."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kcompile.errors import CompileError
from kcompile.python import paths
from kcompile.python.collecting import Appender, Collected, private_lists
from kcompile.python.frames import Frame
from kcompile.python.session import session
from kcompile.python.state import ABSENT, Slot, Unmergeable, combine, transform
from kcompile.trace import blocks, draws, regions
from kcompile.trace.graph import Meta
from kcompile.trace.recorder import active, requires_grad
from kcompile.trace.storages import Input, Scope, Storage
from kcompile.trace.symbols import NUMBERS, SYMBOLIC, is_unbacked, kind_of

_PASSES = 8  # each pass can only add a carried value or widen one, so real loops settle in two or three
_WIDTH = {bool: 0, int: 1, float: 2}


class NotWorthRolling(Exception):
    """The body runs no torch op: it is Python's to run, now."""


@dataclass(eq=False)
class _Carried:
    """One tensor or number that goes from step to step."""

    start: Any  # ABSENT if the first step assigns it
    type: Any  # a Meta, or bool, int or float
    entry: Any = None  # an Input or a symbol, in the present pass
    exit: Any = None
    row: Any = None  # of the tensor that collects a list: what each step appends


class Roll:
    """One attempt to make a loop. `step(index)` runs the body and gives the condition for going on."""

    def __init__(self, step: Callable[[Any], Any], limit: Any, frame: Frame, start: int, tests: set[Any]) -> None:
        """The frame is parked. Each step begins at the position `start`, which the frame goes on from if none runs."""
        self.step, self.limit, self.frame, self.start, self.recorder = step, limit, frame, start, active()
        self.tests = set(tests)  # that decide whether a step runs
        names = private_lists(frame) if limit is not None else []
        self.before = paths.snapshot(frame)
        variables = [slot for slot in self.before.slots() if slot.variable in names]
        self.lists = [
            slot for slot in variables if type(self.before.before(slot)) is list
        ]  # a step may append to these
        self.waited_before = list(paths.waiting(frame))
        self.ends = set(self.waited_before)  # where a step may leave the loop to
        self.templates: dict[Slot, Any] = {}  # each changed slot's value, with `_Carried` for what varies
        self.dropped: dict[Slot, Unmergeable] = {}
        self.carried: list[_Carried] = []
        self.collected: dict[Slot, Any] = {}  # for each list that grows, the `_Carried` of its rows
        self.latest: dict[Slot, _Carried] = {}  # and of its last item, if it starts with a tensor
        self.differentiated: set[int] = set()  # outer tensors to which a step gives a history, for the next to see
        self.of_numbers: set[Slot] = set()
        self.is_settled = False

    def run(self, condition: Any) -> None:
        for _ in range(_PASSES):
            scope, index, again = self._pass()
            if self.is_settled:
                if self.limit is None and condition is True and isinstance(again, bool):
                    raise NotWorthRolling  # what ends it is nothing that the trace carries
                with self.recorder.at(self.recorder.line()):
                    return self._emit(scope, index, again, condition)
        raise self.recorder.refusal("the types of this loop's variables keep changing from step to step")

    def _pass(self) -> tuple[Scope, Any, Any]:
        recorder, count = self.recorder, self.recorder.count
        index = recorder.symbols.unbacked(int, 0, self.limit - 1 if type(self.limit) is int else None)
        with recorder.inside(Scope(recorder.scope, differentiated=self.differentiated)) as scope:
            try:
                self._enter()
                again = self.step(index)
                self.ends |= paths.waiting(self.frame).keys()
            except CompileError as error:
                self._explain(error)
                raise
            finally:
                changes, resized = self.before.undo()
            if self.limit is not None and not is_unbacked(self.limit) and count == recorder.count:
                raise NotWorthRolling
            gained = {key for key, entry in scope.adopted.items() if entry.history is None and entry.has_new_history}
            self.differentiated |= gained
            self.is_settled = not resized and not gained
            for holder in resized:
                self.collected[slot := self._slot_of_list(holder.target)] = None
                if holder.target and isinstance(last := holder.target[-1], Tensor):
                    self.latest[slot] = _Carried(last, _type_of(last))
            for slot in self.templates | changes:
                is_read = paths.is_read(slot, self.frame, [self.start, *self.ends])
                if is_read and slot not in self.collected and slot.holder not in resized:
                    after = changes[slot] if slot in changes else self._initial(slot)
                    self._leave(slot, transform(after, scope.outer_of, paths.opens), scope, index)
            for slot in self.collected if self.is_settled else ():
                self.collected[slot] = self._collect(slot, changes[slot], scope, index)
        return scope, index, again

    def _changes_length(self) -> Exception:
        return self.recorder.refusal(
            "a loop on tensor values changes the length of a list or set",
            "Write into a tensor that is made before the loop.",
        )

    def _slot_of_list(self, target: Any) -> Slot:
        slot = next((slot for slot in self.lists if self.before.before(slot) is target), None)
        if slot is None:
            raise self._changes_length()
        return slot

    def _initial(self, slot: Slot) -> Any:
        value = self.before.before(slot)
        return False if value is ABSENT and paths.is_flag(slot) else value

    def _collect(self, slot: Slot, appender: Any, scope: Scope, index: Any) -> _Carried:
        """A carried tensor with a row for each step."""
        items = appender.items if isinstance(appender, Appender) else []
        if len(items) != 1 or not isinstance(items[0], (Tensor, *SYMBOLIC)):
            raise self._changes_length()
        item: Any = items[0]
        if not isinstance(item, Tensor):
            self.of_numbers.add(slot)
            item = torch.full((), item, dtype=regions.NUMBER_DTYPES[kind_of(item)], device="cpu")
        item = self.recorder.adopt(item)
        row = Meta.of(item)
        paths.check_escapes(row, scope, [index, *(other.entry for other in self.carried)])
        if latest := self.latest.get(slot):
            if appender.reads_back:
                paths.check_alike(latest.type, row)
            latest.exit = item if appender.reads_back else latest.entry.tensor
        lasting = [*(entry.tensor for entry in scope.inputs), *(other.exit for other in self.carried)]
        is_shared = paths.storage_of(item) in [paths.storage_of(t) for t in lasting if isinstance(t, Tensor)]
        if is_shared and any(entry.storage.writes for entry in scope.inputs):
            raise self._changes_length()  # a later step may overwrite what is in the list
        rows = _Carried(ABSENT, row.reshaped((self.limit, *row.shape)), row=item)
        rows.exit = self._open(rows).select_scatter(item, 0, index)
        return rows

    def _enter(self) -> None:
        self.carried = []
        for slot, template in self.templates.items():
            value = transform(template, self._open, paths.opens)
            if paths.is_flag(slot):
                value = False  # or the step would not run
            paths.assign(slot, ABSENT if self.before.before(slot) is ABSENT else value)
        for slot, reason in self.dropped.items():
            paths.give_up_on(slot, reason)
        for slot in self.collected:
            paths.assign(slot, Appender(self._open(self.latest.get(slot))))

    @property
    def _is_on_tape(self) -> bool:
        return torch.is_grad_enabled() and self.recorder.differentiating

    def _open(self, leaf: Any) -> Any:
        if not isinstance(leaf, _Carried):
            return leaf
        self.carried.append(leaf)
        if isinstance(leaf.type, Meta):
            on_tape = self._is_on_tape or (isinstance(leaf.start, Tensor) and requires_grad(leaf.start))
            leaf.entry = self.recorder.add_input(leaf.type, on_tape and blocks.is_inexact(leaf.type))
            return leaf.entry.tensor
        leaf.entry = self.recorder.symbols.unbacked(leaf.type)
        return leaf.entry

    def _leave(self, slot: Slot, after: Any, scope: Scope, index: Any) -> None:
        if slot in self.dropped:
            return
        template = self.templates.get(slot, self._initial(slot))
        after = False if after is ABSENT and paths.is_flag(slot) else after

        def carry(old: Any, new: Any) -> Any:
            if isinstance(new, Tensor):
                own = [index, *(item.entry for item in self.carried)]
                paths.check_escapes(Meta.of(new), scope, own)
            return self._carry(old, new)

        def carry_if_varying(new: Any) -> Any:
            return carry(ABSENT, new) if isinstance(new, Tensor) or is_unbacked(new) else new

        try:
            if template is ABSENT:
                self.templates[slot] = transform(after, carry_if_varying, paths.opens)
            elif (merged := combine(template, after, carry, paths.opens)) is not template or slot in self.templates:
                self.templates[slot] = merged
        except Unmergeable as reason:
            self.templates.pop(slot, None)
            self.dropped[slot], self.is_settled = reason, False
            if not (slot.variable or "").isidentifier():
                paths.give_up_on(slot, reason)

    def _carry(self, old: Any, new: Any) -> _Carried:
        paths.check_plain(old)
        paths.check_plain(new)
        if isinstance(old, _Carried):
            carried = old
        elif isinstance(new if old is ABSENT else old, (Tensor, *NUMBERS)):
            carried, self.is_settled = _Carried(old, _type_of(new if old is ABSENT else old)), False
        else:
            raise Unmergeable(f"{paths.describe(old)} before a step and {paths.describe(new)} after it")
        known, found = carried.type, _type_of(new) if isinstance(new, (Tensor, *NUMBERS)) else None
        if isinstance(known, Meta) and isinstance(found, Meta):
            paths.check_alike(known, found)
        elif isinstance(known, Meta) and found and not known.shape and paths.fits(new, known):
            new = paths.as_tensor(new, known)
        elif isinstance(known, Meta) or not found or (isinstance(found, Meta) and not paths.fits(known(), found)):
            start = known if isinstance(known, Meta) else known()
            raise Unmergeable(f"{paths.describe(start)} before a step and {paths.describe(new)} after it")
        elif isinstance(found, Meta) or _WIDTH[found] > _WIDTH[known]:
            carried.type, self.is_settled = found, False
        carried.exit = self.recorder.adopt(new) if isinstance(new, Tensor) else new
        return carried

    def _explain(self, error: CompileError) -> None:
        for slot, reason in self.dropped.items():
            if error is session().unbound.get(slot.variable):
                raise self.recorder.refusal(
                    f"{slot} is {reason}",
                    "The number of steps depends on tensor values, so it must keep one type, dtype and shape.",
                ) from None

    def _emit(self, scope: Scope, index: Any, again: Any, condition: Any) -> None:
        limit = self.limit
        copies = self._copies_of_numbers(scope, [item for item in (condition, again) if isinstance(item, Tensor)])
        if (
            limit is not None
            and condition is True
            and again is True
            and self._is_on_tape
            and not self.recorder.is_per_sample
        ):
            draws.hoist(scope, index, limit)
        written = paths.written([scope])
        entries = [scope.adopted[id(outer)] for outer in written]
        invariant = [entry for entry in scope.adopted.values() if entry not in entries]
        parameters = [index, *(item.entry for item in self.carried), *entries, *invariant]
        body = blocks.Block.close(scope, parameters, [again, *(item.exit for item in self.carried), *written])
        spoiled = self._check_aliases(body, scope)
        starts = [self._start(item) for item in self.carried]
        operands = [*starts, *written, *(entry.outer for entry in invariant)]
        steps, *finals = regions.Repeat(body, len(starts) + len(written))(limit, condition, operands)
        for outer, final in zip(written, finals[len(starts) :], strict=True):
            paths.write_back(outer, final, [scope])
        for storage, refusal in spoiled.items():
            storage.spoiled = refusal
        always_runs = condition is True and not is_unbacked(limit)
        paths.link_aliases(finals[: len(starts)], lambda at: self._sources(self.carried[at], scope, always_runs))
        for item, start, final in zip(self.carried, starts, finals, strict=False):
            if isinstance(item.start, Tensor) and not always_runs:
                session().identities[id(final)] = final, [(steps == 0, start)]
                if requires_grad(start) and not requires_grad(final):  # without a step it would still need a gradient
                    session().assumed_at |= self.tests
        results = dict(zip(self.carried, finals, strict=False))
        results.update({number: results[copy] for number, copy in copies.items()})
        for slot, template in self.templates.items():
            value = transform(template, lambda x: results[x] if isinstance(x, _Carried) else x, paths.opens)
            paths.assign(slot, value)
            is_named = (slot.variable or "").isidentifier()
            if not always_runs and is_named and self._initial(slot) is ABSENT and self._is_read_without_a_step(slot):
                self._require_a_step(slot, value, steps)
        for slot, rows in self.collected.items():
            taken = results[rows] if condition is True and again is True else results[rows].narrow(0, 0, steps)
            paths.assign(slot, Collected(self.before.before(slot), taken, slot in self.of_numbers))
        for slot, reason in self.dropped.items():
            paths.give_up_on(slot, reason)

    def _is_read_without_a_step(self, slot: Slot) -> bool:
        return paths.is_read(slot, self.frame, [self.start, *self.waited_before])

    def _copies_of_numbers(self, scope: Scope, conditions: list[Tensor]) -> dict[_Carried, _Carried]:
        """Under vmap samples stop at different steps. A number is the same for all that go on, but not afterwards."""
        if not conditions or not self.recorder.is_per_sample:
            return {}
        numbers = [item for item in self.carried if not isinstance(item.type, Meta)]
        copies = {item: _Carried(item.start, paths.per_sample(conditions[0], item.type())) for item in numbers}
        with self.recorder.inside(scope):
            for number, copy in copies.items():
                self._open(copy)
                copy.exit = paths.as_tensor(number.exit, copy.type)
        return copies

    def _start(self, carried: _Carried) -> Any:
        if not isinstance(carried.type, Meta):
            return carried.type() if carried.start is ABSENT else carried.start
        if isinstance(carried.start, Tensor):
            return self.recorder.adopt(carried.start)
        return paths.as_tensor(0 if carried.start is ABSENT else carried.start, carried.type)

    def _check_aliases(self, body: blocks.Block, scope: Scope) -> dict[Storage, Exception]:
        """Each carried tensor enters a step with memory of its own, which must not hide a write to it.

        Gives the starts that eager would have overwritten, each with the error for reading it later.
        """
        read = [item for item in self.carried if isinstance(item.entry, Input) and body.graph.uses(item.entry.value)]
        changed = {entry.storage for entry in scope.inputs if entry.storage.writes}
        outer_changed = {paths.source_of(entry.tensor, scope) for entry in scope.inputs if entry.storage.writes}
        refusal = self.recorder.refusal(
            "this loop writes in place to a tensor that one of its variables also names on some steps",
            "Clone it, or write out of place: y = y + 1 for y += 1.",
        )
        starts = [paths.storage_of(self.recorder.adopt(i.start)) if isinstance(i.start, Tensor) else None for i in read]
        for item, start in zip(read, starts, strict=True):
            exit, is_written = paths.storage_of(item.exit), item.entry.storage.writes
            shared = [other for other in read if other is not item and paths.storage_of(other.exit) is exit]
            adopted = any(entry.storage is exit for entry in scope.adopted.values())
            shares_start = start is not None and starts.count(start) > 1 and is_written
            if (
                shares_start
                or start in outer_changed
                or (adopted and exit in changed)
                or (is_written and (shared or adopted))
            ):
                raise refusal
        # A write reaches a start that is handed on to another variable too, as when two buffers swap.
        entries = {item.entry.storage for item in read}
        hands_on = any(paths.storage_of(item.exit) in entries - {item.entry.storage} for item in read)
        overwritten = [bool(item.entry.storage.writes or (hands_on and entries & changed)) for item in read]
        return {start: refusal for start in blocks.selected(starts, overwritten) if start is not None}

    def _sources(self, carried: _Carried, scope: Scope, always_runs: bool) -> list[Storage]:
        exits = paths.sources_of(carried.exit if carried.row is None else carried.row, scope)
        passed_on = any(isinstance(item.entry, Input) and item.entry.storage in exits for item in self.carried)
        others = self.carried if passed_on else [] if always_runs else [carried]
        starts = [self.recorder.adopt(item.start) for item in others if isinstance(item.start, Tensor)]
        return [*exits, *map(paths.storage_of, starts)]

    def _require_a_step(self, slot: Slot, value: Any, steps: Any) -> None:
        """Eager fails to read a variable that only the body assigns, if no step ran."""

        def require() -> None:
            self.recorder.require(steps > 0, UnboundLocalError, f"{slot} has no value: the loop ran no step")

        if isinstance(value, Tensor):
            paths.storage_of(value).on_first_read = require


def _type_of(item: Any) -> Any:
    return Meta.of(item).dense() if isinstance(item, Tensor) else kind_of(item)
