"""A kernel while it is being put together: its stored stages, and the reads in it that are yet to be decided."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from xdsl.ir import SSAValue

from kcompile.nests import sorted_rows, transforms
from kcompile.nests.nest import Nest, Update
from kcompile.nests.rewriting import Rewrite, at_element
from kcompile.nests.scalars import TRUE, Fold, Node, Read, Var, walk
from kcompile.passes.fusion.costs import Nesting
from kcompile.passes.fusion.stages import Stage

# Past these a kernel takes in no more: LLVM's time grows faster than its input, and registers run out.
_MOST_NODES = 2000
_MOST_RESULTS = 12
_MOST_OPERANDS = 96


@dataclass(eq=False)
class Group:
    position: int
    """The place in the block where the kernel will run: that of its last stage."""
    device: str
    readers: dict[SSAValue, dict[Group, None]]
    """Shared by the groups of a block: who reads each tensor."""
    reason: str | None = None
    is_closed: bool = False
    is_pinned: bool = False
    """Whether it depends on something that has been placed, and so cannot run before that."""
    nest: Nest = field(default_factory=lambda: Nest([]))
    values: list[SSAValue] = field(default_factory=list)
    sources: int = 0
    folds: int = 0
    reads: dict[SSAValue, dict[Read, Nesting]] = field(default_factory=dict)
    _seen: set[Node] = field(default_factory=set)
    _inlined: dict[Node, Node] = field(default_factory=dict)
    _effects: list[tuple[Node, Nesting]] = field(default_factory=list)

    @property
    def outer_loop(self) -> Var | None:
        return next((update.loops[0] for update in self.nest.updates if update.loops), None)

    @property
    def is_long(self) -> bool:
        return len(self._seen) > _MOST_NODES or len(self.reads) > _MOST_OPERANDS

    @property
    def is_full(self) -> bool:
        return self.is_long or len(self.values) >= _MOST_RESULTS

    def add(self, stage: Stage, updates: list[Update]) -> None:
        if not self.values and not self.nest.checks:
            self.nest.line = stage.line
        if stage.result is None or stage.value is None:
            self.nest.checks += updates
        else:
            self.nest.results.insert(0, replace(stage.result, updates=updates))
            self.values.insert(0, stage.value)
        self.sources |= stage.sources
        for update in updates:
            self._register(update.roots, Nesting(update.loops))

    def inline(self, stage: Stage) -> None:
        """Computes the map at each place where this group reads it."""
        assert stage.value is not None
        (update,) = stage.updates
        checks = transforms.effects(update)
        added = []
        for read, around in self.reads.pop(stage.value).items():
            rewrite = at_element(update, read.coordinates, read.mask)
            self._inlined[read] = rewrite(update.value)
            self._effects += [(rewrite(check), around) for check in checks]
            added += self._register([self._inlined[read]], around)
        del self.readers[stage.value][self]
        found = (at for read in added for at in read.coordinates)
        loops = list(dict.fromkeys(loop for update in self.nest.updates for loop in update.loops))
        if not self.is_closed and (factor := transforms.reshape_factor(found, loops)):
            self.restructure(lambda update: transforms.factored(update, *factor))
        if any(read.is_key for read in map(sorted_rows.ordered, added) if read):
            # What the sorted index gathers is then seen to be read once for each row, and may be computed there.
            transforms.rewrite_folds(self.finish(), sorted_rows.with_its_own_row)
            self._register_anew()

    def restructure(self, change: Callable[[Update], tuple[Rewrite, tuple[Var, ...]] | None]) -> None:
        transforms.rewrite_nest(self.finish(), lambda update: [change(update)])
        self._register_anew()

    def _register_anew(self) -> None:
        for tensor in self.reads:
            del self.readers[tensor][self]
        self.reads, self._seen, self.folds = {}, set(), 0
        for update in self.nest.updates:
            self._register(update.roots, Nesting(update.loops))

    def _register(self, roots: Sequence[Node], around: Nesting) -> list[Read]:
        added = []
        pending = [(root, around) for root in roots]
        while pending:
            node, around = pending.pop()
            if node in self._seen:
                continue
            self._seen.add(node)
            self.folds += isinstance(node, Fold)
            if isinstance(node, Read):
                self.reads.setdefault(node.tensor, {})[node] = around
                self.readers.setdefault(node.tensor, {})[self] = None
                added.append(node)
            pending += around.of_operands(node)
        return added

    def finish(self) -> Nest:
        """Puts what was inlined in the place of its reads."""
        inlined = self._inlined
        resolve: Rewrite = Rewrite(hook=lambda node: resolve(inlined[node]) if node in inlined else None)
        transforms.rewrite_nest(self.nest, lambda update: [(resolve, update.loops)])
        # A constant that is known only now can simplify away a read, and with it the checks behind it.
        present = set(self.nest.nodes()) if self._effects else set()
        for effect, around in self._effects:
            node = resolve(effect)
            loops = (*around.loops, *(fold.variable for fold in around.folds if not fold.is_ragged))
            if node not in present and node.free <= set(loops):
                self.nest.checks += transforms.lost_checks([node], Update(tuple(dict.fromkeys(loops)), (), TRUE))
                present.update(walk(node))
        self._inlined, self._effects = {}, []
        return self.nest
