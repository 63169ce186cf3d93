"""The `schedule` dialect: how a kernel runs. Nothing in it changes what the kernel computes.

    loops.nest (add from 0) : ... attributes {schedule = #schedule.kernel<threads = 8, results = [<store = private>]>} {
      loops.for %e < E attributes {schedule = #schedule.loop<threads = static, strands = 4>} { ... }
    }

Passes record each decision as a field of a *plan*, or as one of the ops below, and emitters only translate them. A
field that has its default is not printed, and a CPU runs a nest without plans in order. `races` verifies the
plans. To add a decision, add a field: its type says how it is printed and parsed.
"""

import dataclasses
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any, ClassVar, Self, get_args

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Data, Dialect, Operation
from xdsl.irdl import irdl_attr_definition, irdl_op_definition, operand_def, prop_def, result_def
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from kcompile.dialects import loops, scalars, syntax
from kcompile.dialects.formats import FormattedOp, untyped
from kcompile.dialects.sizes import Size


class Sharing(StrEnum):
    """How threads share the iterations of a loop."""

    NONE = auto()
    STATIC = auto()  # one range for each thread
    DYNAMIC = auto()  # small ranges, on demand
    OWNER = auto()  # each thread runs the iterations whose destination row it owns
    GRID = auto()  # each iteration goes to a team of a GPU's threads, all of which compute what stands directly in it
    TEAM = auto()  # among the team around it, which outside the loops over the grid is the block


class Tail(StrEnum):
    """What runs any iterations that are left after a loop's whole steps."""

    STEP = auto()  # one shorter step, since their number is known
    MASKED = auto()  # single vectors under a mask
    SCALAR = auto()  # single vectors, and then one iteration at a time


class Store(StrEnum):
    """How the updates of a result reach memory."""

    PLAIN = auto()  # no two threads reach one element
    PRIVATE = auto()  # each thread has a copy, and the copies are merged at the end
    ATOMIC = auto()
    SHARED = auto()  # atomics on the block's copy in shared memory, which is combined in at the end
    TOTAL = auto()  # there is one element: threads accumulate in a register, and each block does one atomic
    RACING = auto()  # an overwriting scatter, in which any one of the stores to an element may win
    ELECTED = auto()  # an overwriting scatter whose mask lets one iteration through to each element


class Way(StrEnum):
    """How the lanes of a loop reach their elements."""

    DIRECT = auto()  # at one place, side by side, or at a short stride
    APART = auto()  # one lane after another
    TABLE = auto()  # by choosing among all the elements of a tiny tensor
    ROWS = auto()  # with one load a lane for this read and its neighbours, such as a point's coordinates
    REPEATED = auto()  # with one short load, each element of which stands for several lanes in a row
    INTERLEAVED = auto()  # with one store for this update and the neighbours that fill its gaps
    RUNS = auto()  # with the lanes of a sorted run combined in registers first


class Sort(StrEnum):
    NONE = auto()
    COUNTING = auto()  # each thread counts and places one range of the keys
    LIBRARY = auto()  # torch's, of keys that have been checked


@dataclass(frozen=True)
class Plan:
    @classmethod
    def of(cls, op: Operation) -> Self:
        found: Any = op.attributes.get("schedule")
        return _DEFAULTS[cls] if found is None else found.data

    @classmethod
    def amend(cls, op: Operation, **changes: Any) -> None:
        plan = cls.of(op)
        if any(getattr(plan, name) != value for name, value in changes.items()):
            op.attributes["schedule"] = ATTRIBUTES[cls](dataclasses.replace(plan, **changes))

    def __str__(self) -> str:
        given = ((name, value) for name, value in vars(self).items() if value != getattr(type(self), name))
        return f"<{', '.join(name if value is True else f'{name} = {_spell(value)}' for name, value in given)}>"


def _spell(value: object) -> str:
    return f"[{', '.join(map(str, value))}]" if isinstance(value, tuple) else str(value)


def _parse(parser: AttrParser, kind: Any) -> Any:
    if kind is Size:
        return syntax.parse_size(parser)
    if kind in (int, str):
        return parser.parse_integer() if kind is int else parser.parse_identifier()
    if items := get_args(kind):
        return tuple(parser.parse_comma_separated_list(parser.Delimiter.SQUARE, lambda: _parse(parser, items[0])))
    types = {field.name: field.type for field in dataclasses.fields(kind)} if issubclass(kind, Plan) else {}

    def one_of(words: Any) -> str:
        return parser.expect(lambda: parser.parse_optional_keyword_in(words), f"expected one of {', '.join(words)}")

    def field() -> tuple[str, Any]:
        name = one_of(types)
        return name, types[name] is bool or (parser.parse_punctuation("=") and _parse(parser, types[name]))

    if not types:
        return kind(one_of(list(kind)))
    return kind(**dict(parser.parse_comma_separated_list(parser.Delimiter.ANGLE, field)))


@dataclass(frozen=True)
class ResultPlan(Plan):
    store: Store = Store.PLAIN
    wide: bool = False  # its copies are in f64
    streamed: bool = False  # it is stored past the caches, by a launch that moves `stream_from` bytes
    runs: bool = False  # a warp combines its updates of one element before it stores them
    vectors: bool = False  # a thread's updates of neighbouring elements are one atomic
    capacity: int = 0  # the elements of its copy in shared memory
    rounds: int = 1  # how many times a block goes round its loop, to pay for the atomics that it ends with


@dataclass(frozen=True)
class Multiple(Plan):
    symbol: str = ""
    factor: int = 1


@dataclass(frozen=True)
class KernelPlan(Plan):
    """`multiples` and capacities are assumptions. A launch that breaks one runs without vectors or shared copies."""

    threads: Size = 1  # how many of a CPU's threads the work can pay for
    block: int = 0  # the threads in each block of a GPU
    in_parts: bool = False  # the work is cut for that many threads, however few there are to run it
    results: tuple[ResultPlan, ...] = ()  # one for each, or none if they all have the default
    multiples: tuple[Multiple, ...] = ()
    stream_from: int = 0
    sort: Sort = Sort.NONE
    brief: bool = False  # it takes microseconds, and so keeps Python's lock
    tile: int = 1  # the most rows in a tile
    places: tuple[int, ...] = ()  # where in a GPU's shared memory each local tensor of a tile begins

    def result(self, target: int) -> ResultPlan:
        return self.results[target] if self.results else _DEFAULTS[ResultPlan]


@dataclass(frozen=True)
class LoopPlan(Plan):
    threads: Sharing = Sharing.NONE
    team: int = 1
    lanes: int = 1  # consecutive iterations that a thread takes at a time
    tail: Tail = Tail.SCALAR
    tail_lanes: int = 1  # of the tail's vectors
    strands: int = 1  # parts of the range from which iterations are taken in turn, so that none waits for the last
    records: int = 0  # a warp moves its threads' records of up to so many vectors in order, and shuffles them
    unrolled: bool = False
    in_flight: int = 1  # steps that a GPU's thread makes together, so that their loads overlap
    skewed: bool = False  # vectors begin where the row's place in a dense matrix is aligned, and the ends go singly
    each_lane: bool = False  # a fold inside a loop with lanes runs for one of them after another
    guarded: bool = False  # it runs only where the one mask of all its updates holds
    wide: bool = False  # a fold sums f32 in f64


@dataclass(frozen=True)
class OpPlan(Plan):
    """Of an op that holds no loop."""

    way: Way = Way.DIRECT
    held: int = 0  # an update accumulates in a register throughout so many of the loops around it
    wide: bool = False  # that register, or a scan's, is f64
    owner: bool = False  # this bound gives the row that decides which thread runs the iteration
    skips: int = 0  # so many ops before a select give one of its choices, and run only if a lane takes that
    narrow: bool = False  # a repeated read stays a short vector, and so does what is computed from such alone
    at_once: bool = False  # an update is made where it stands, and not with the others at the end of its block
    each_lane: bool = False  # a prefetch is made for one lane after another


@dataclass(frozen=True)
class Panels(Plan):
    """`count` ranges of a product's columns, side by side. A block of `rows` by `columns` is summed in registers."""

    rows: int = 1
    columns: int = 1
    count: int = 1


@dataclass(frozen=True)
class ProductPlan(Plan):
    """Without panels, a product is summed one element at a time."""

    lanes: int = 1
    panels: tuple[Panels, ...] = ()
    packed: bool = False  # the right factor is copied so that a panel is contiguous: a weight once, rows in each tile
    depth: int = 0  # the terms of the sum that a GPU's block, which sums a whole panel, stages at a time
    tensor_cores: bool = False  # it uses them in the calls during which torch allows TF32
    vectors: bool = False  # a sum over the rows is added to its result by vector atomics


class PlanAttr(Data[Plan]):
    kind: ClassVar[type[Plan]]

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Plan:
        return _parse(parser, cls.kind)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(str(self.data))


_DEFAULTS: dict[type[Plan], Any] = {kind: kind() for kind in Plan.__subclasses__()}
ATTRIBUTES: dict[type[Plan], Any] = {
    kind: irdl_attr_definition(type(f"{kind.__name__}Attr", (PlanAttr,), {"name": f"schedule.{name}", "kind": kind}))
    for name, kind in (("kernel", KernelPlan), ("loop", LoopPlan), ("op", OpPlan), ("product", ProductPlan))
}


@irdl_op_definition
class PrefetchOp(scalars.AccessOp):
    """A hint that this element will be read soon. It never faults, wherever it points."""

    name = "schedule.prefetch"


@irdl_op_definition
class PrefetchResultOp(loops.ResultAccessOp):
    """The same for an element that will be updated."""

    name = "schedule.prefetch_result"
    LEADING: ClassVar[int] = 0


@irdl_op_definition
class KeepOp(FormattedOp):
    """Remembers this iteration's value, so that a later loop of the same extent need not compute it again."""

    name = "schedule.keep"
    value = operand_def()
    row = prop_def(StringAttr)
    assembly_format = untyped("$value `in` custom<Bare>($row) attr-dict")


@irdl_op_definition
class RecallOp(FormattedOp):
    """What `schedule.keep` put in this row at the same iteration of an earlier loop."""

    name = "schedule.recall"
    result = result_def()
    row = prop_def(StringAttr)
    assembly_format = "custom<Bare>($row) attr-dict `:` type($result)"


PREFETCHES = PrefetchOp | PrefetchResultOp
Schedule = Dialect("schedule", [PrefetchOp, PrefetchResultOp, KeepOp, RecallOp], [*ATTRIBUTES.values()])
