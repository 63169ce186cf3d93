"""Updates of memory that other threads update too."""

from __future__ import annotations

from collections.abc import Sequence

from kcompile.backends.cuda.emit.intrinsics import SHARED, Pointer, Thread, i32
from kcompile.backends.cuda.tuning import WARP
from kcompile.backends.llvm.function import BITS, Value, constant, stored
from kcompile.dialects import primitives
from kcompile.dialects.types import DType

# PTX's name for each type that it adds atomically, and the constraint for a register that holds one.
_OPERANDS = {
    DType.I32: ("s32", "r"),
    DType.I64: ("s64", "l"),
    DType.F16: ("f16", "h"),
    DType.BF16: ("bf16", "h"),
    DType.F32: ("f32", "f"),
    DType.F64: ("f64", "d"),
}


def _relaxed(address: Pointer) -> str:
    return f'syncscope("{"block" if address.space == SHARED else "device"}") monotonic'


def _load(code: Thread, address: Pointer, dtype: DType) -> Value:
    type = constant(0, dtype).type
    return code.value(f"load atomic {type}, {address} {_relaxed(address)}, align {dtype.itemsize}", dtype)


def modify(code: Thread, instruction: str, address: Pointer, value: Value) -> Value:
    return code.value(f"atomicrmw {instruction} {address}, {value} {_relaxed(address)}", value.dtype)


def reduce(code: Thread, operation: str, address: Pointer, values: Sequence[Value]) -> None:
    """An atomic that returns nothing, on one element or on an aligned vector. Nothing waits for it.

    LLVM writes only `atom`, which ptxas leaves as a round trip in any kernel that holds a fence.
    """
    dtype = values[0].dtype
    type, constraint = _OPERANDS[dtype]
    if operation in ("umin", "umax") or (operation == "add" and not dtype.is_float):
        operation, type = operation.removeprefix("u"), type.replace("s", "u")
    places = ", ".join(f"${k + 1}" for k in range(len(values)))
    type, places = (type, places) if len(values) == 1 else (f"v{len(values)}.{type}", f"{{{places}}}")
    text = f"red.relaxed.gpu.global.{operation}.{'noftz.' * dtype.is_half}{type} [$0], {places};"
    operands, constraints = ", ".join(map(str, (address, *values))), "l" + f",{constraint}" * len(values)
    code.do(f'call void asm sideeffect "{text}", "{constraints}"({operands})')


def _native(code: Thread, operation: str, address: Pointer, value: Value) -> None:
    if address.space != SHARED:
        reduce(code, operation, address, [value])
    elif value.dtype.itemsize == 4:
        modify(code, operation, address, value)
    else:
        assert operation == "add", "shared memory has atomics only for integers of 32 bits"
        _add_by_halves(code, address._replace(dtype=DType.I32), value)


def _add_by_halves(code: Thread, address: Pointer, value: Value) -> None:
    """Whoever makes the low half overflow carries into the high one."""
    low, high = (code.cast(half, DType.I32) for half in (value, code.binary("lshr", value, 32)))
    carry = code.binary("icmp ult", code.apply("add", modify(code, "add", address, low), low), low)
    high = code.apply("add", high, code.cast(carry, DType.I32))
    with code.when(code.apply("ne", high, 0)):
        modify(code, "add", code.element(address, i32(1)), high)


def update(code: Thread, combiner: str, address: Pointer, value: Value) -> None:
    """`set` is a relaxed atomic store: by PTX's memory model that is no race, and one of the stores wins."""
    dtype = value.dtype
    if combiner == "set":
        bits = code.bitcast(code.cast(value, stored(dtype)), BITS[dtype.itemsize])
        code.do(f"store atomic {bits}, {address} {_relaxed(address)}, align {dtype.itemsize}")
    elif dtype is DType.BOOL:
        with code.when(code.apply("ne", value, primitives.identity(combiner, dtype))):
            update(code, "set", address, value)
    elif (dtype.itemsize < 4 and (dtype, combiner) != (DType.F16, "add")) or combiner == "mul":
        _by_swapping(code, combiner, address, value)
    elif combiner == "add" or not dtype.is_float:
        _native(code, combiner, address, value)
    else:
        _float_extreme(code, combiner, address, value)


def _float_extreme(code: Thread, combiner: str, address: Pointer, value: Value) -> None:
    """Floats order as signed integers where they are positive, and the other way round as unsigned where negative.

    A NaN takes the sign with which it beats everything. One of the other sign can only have been there from the start,
    and stays because no thread that sees a NaN stores. The look also spares most updates their atomic.
    """
    dtype, is_max = value.dtype, combiner == "max"
    integer = BITS[dtype.itemsize]
    present = code.bitcast(_load(code, address, integer), dtype)
    may_win = code.binary("fcmp uge" if is_max else "fcmp ule", value, present)
    with code.when(code.all_of(may_win, code.apply("eq", present, present))):
        nan = integer.limits[1] if is_max else -1
        bits = code.apply("select", code.apply("ne", value, value), nan, code.bitcast(value, integer))
        with code.when(code.apply("ge", bits, 0)):
            _native(code, combiner, address, bits)
        with code.when(code.apply("lt", bits, 0)):
            _native(code, "umin" if is_max else "umax", address, bits)


def _by_swapping(code: Thread, combiner: str, address: Pointer, value: Value) -> None:
    """Compare-and-swap until it holds. An element narrower than 4 bytes is swapped with the word around it."""
    dtype = value.dtype
    word, own = BITS[max(dtype.itemsize, 4)], BITS[dtype.itemsize]
    shift = constant(0, word)
    if own is not word:
        inside = code.binary("and", code.value(f"ptrtoint {address} to i64", DType.I64), 3)
        address = code.element(address._replace(dtype=DType.U8), code.apply("neg", inside))
        shift = code.binary("shl", code.cast(inside, word), 3)
    seen = code.variable(_load(code, address, word))
    with code.repeat() as again:
        expected = code.get(seen)
        old = code.cast(code.binary("lshr", expected, shift), own)
        new = code.bitcast(code.combine(combiner, code.bitcast(old, dtype), value), own)
        change = code.binary("xor", old, new)
        change = change if own is word else code.convert("zext", change, word)
        wanted = code.binary("xor", expected, code.binary("shl", change, shift))
        outcome = code.register(f"cmpxchg {address}, {expected}, {wanted} {_relaxed(address)} monotonic")
        found = code.value(f"extractvalue {{{expected.type}, i1}} {outcome}, 0", word)
        code.set(seen, found)
        again.append(code.apply("ne", found, expected))


def combine_runs(
    code: Thread, combiner: str, members: Value, key: Value, values: Sequence[Value]
) -> tuple[Value, list[Value]]:
    """Combines the values of neighbouring lanes with equal keys. Returns whether this lane ends a run, and the totals.

    `members` are the first lanes of the warp, and all get here together.
    """
    lane = code.warp_lane
    starts_run = code.apply(
        "or", code.apply("eq", lane, 0), code.apply("ne", key, code.exchange("up", key, i32(1), members))
    )
    starts = code.ballot(starts_run, members)
    totals = [code.variable(value) for value in values]
    with code.when(code.apply("ne", starts, members)):
        so_far = code.binary("shl", starts, code.apply("sub", WARP - 1, lane))
        distance = code.intrinsic("ctlz", so_far, constant(False, DType.BOOL))
        for total, value in zip(totals, values, strict=True):
            code.set(total, code.scan_from(combiner, value, distance, WARP, members))
    continuing = code.binary("lshr", code.binary("and", members, code.apply("not", starts)), 1)
    ends_run = code.apply("eq", code.binary("and", code.binary("lshr", continuing, lane), 1), 0)
    return ends_run, [code.get(total) for total in totals]
