"""Floating-point arithmetic, comparisons and conversions.

The `.approx` instructions are computed accurately, so errors measured here are a little below a GPU's.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from kcompile.backends.simulator.registers import TYPES, Array, Decoder, Frame, Step, parts
from kcompile.backends.simulator.rounding import fma, rounded

FORMATS = {"f16", "bf16", "f16x2", "bf16x2", "f32", "f64"}
_ROUNDINGS = ("rn", "rz", "rm", "rp")


def widen(value: Array, format_: str) -> Array:
    """A 16-bit pattern as the float64 that it means; anything else as it is."""
    if format_ == "f16":
        return value.view("f2").astype("f8")
    if format_ == "bf16":
        return (value.astype("u4") << 16).view("f4").astype("f8")
    return value


def narrow(value: Array, format_: str) -> Array:
    """Rounds to nearest, once, into the format."""
    if format_ == "f16":
        return value.astype("f2").view("u2")
    if format_ != "bf16":
        return value.astype(TYPES[format_], copy=False)
    single = value.astype("f4")
    bits = single.view("u4")
    if value.dtype != single.dtype:  # round to odd, so that the second rounding cannot add an error
        bits = bits - (np.abs(single) > np.abs(value)) | (single != value)
    return np.where(np.isnan(single), 0x7FFF, bits + 0x7FFF + (bits >> 16 & 1) >> 16).astype("u2")


def flush(value: Array) -> Array:
    return np.where(np.abs(value) < np.finfo(value.dtype).tiny, np.copysign(0, value), value)


def _saturate(value: Array) -> Array:
    return np.fmin(np.fmax(value, 0), 1)


def _extreme(pick: Callable[..., Array], signs: Callable[..., Array]) -> Callable[..., Array]:
    """min or max, with -0.0 below 0.0."""

    def extreme(a: Array, b: Array) -> Array:
        raw = f"u{a.dtype.itemsize}"
        return np.where(a == b, signs(a.view(raw), b.view(raw)).view(a.dtype), pick(a, b))

    return extreme


def _accurately(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda value: function(value.astype("f8")).astype(value.dtype)


_OPERATIONS: dict[str, tuple[Callable[..., Array], int]] = {
    "add": (np.add, 2),
    "sub": (np.subtract, 2),
    "mul": (np.multiply, 2),
    "div": (np.divide, 2),
    "fma": (fma, 3),
    "mad": (fma, 3),
    "neg": (np.negative, 1),
    "abs": (np.abs, 1),
    "sqrt": (np.sqrt, 1),
    "rcp": (np.reciprocal, 1),
    "copysign": (lambda sign, magnitude: np.copysign(magnitude, sign), 2),
    "min": (_extreme(np.fmin, np.bitwise_or), 2),
    "max": (_extreme(np.fmax, np.bitwise_and), 2),
    "min.NaN": (_extreme(np.minimum, np.bitwise_or), 2),
    "max.NaN": (_extreme(np.maximum, np.bitwise_and), 2),
    "rsqrt": (_accurately(lambda value: 1 / np.sqrt(value)), 1),
    "ex2": (_accurately(np.exp2), 1),
    "lg2": (_accurately(np.log2), 1),
    "sin": (_accurately(np.sin), 1),
    "cos": (_accurately(np.cos), 1),
    "tanh": (_accurately(np.tanh), 1),
}


def _with_flags(decoder: Decoder, function: Callable[..., Array]) -> Callable[..., Array]:
    flushed = (lambda *values: flush(function(*map(flush, values)))) if decoder.take("ftz") else function
    return (lambda *values: _saturate(flushed(*values))) if decoder.take("sat") else flushed


def in_format(function: Callable[..., Array], format_: str) -> Callable[..., Array]:
    """Lifts a function of floats to the registers of a format."""
    if format_ in ("f32", "f64"):
        return function
    if not format_.endswith("x2"):
        return lambda *values: narrow(function(*(widen(value, format_) for value in values)), format_)
    single = in_format(function, format_.removesuffix("x2"))

    def paired(*values: Array) -> Array:
        low, high = (single(*((value >> shift).astype("u2") for value in values)) for shift in (0, 16))
        return high.astype("u4") << 16 | low

    return paired


def _arithmetic(decoder: Decoder) -> Step:
    name = f"{decoder.name}.NaN" if decoder.name in ("min", "max") and decoder.take("NaN") else decoder.name
    function, arity = _OPERATIONS[name]
    decoder.take("approx", "full")
    function = _with_flags(decoder, rounded(function, decoder.take(*_ROUNDINGS)))
    return decoder.apply(in_format(function, decoder.type), *[decoder.type] * (arity + 1))


_COMPARISONS: dict[str, Callable[..., Array]] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b) if a.dtype.kind == "f" else a != b,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}


def compare(decoder: Decoder) -> Step:
    """setp, of integers too."""
    relation, format_ = decoder.take(*_COMPARISONS), decoder.type
    if not relation:
        raise decoder.unknown()
    holds = _COMPARISONS[relation]
    if decoder.take("ftz"):
        return decoder.apply(lambda a, b: holds(flush(a), flush(b)), "pred", format_, format_)
    if format_ in ("f16", "bf16"):
        return decoder.apply(lambda a, b: holds(widen(a, format_), widen(b, format_)), "pred", format_, format_)
    if not format_.endswith("x2"):
        return decoder.apply(holds, "pred", format_, format_)
    writers = [decoder.writer(operand, "pred") for operand in parts(decoder.operands[0])]
    readers = [decoder.reader(operand, format_) for operand in decoder.operands[1:]]

    def compare_pairs(frame: Frame) -> None:
        for k, write in enumerate(writers):
            write(frame, holds(*(widen((read(frame) >> 16 * k).astype("u2"), format_[:-2]) for read in readers)))

    return compare_pairs


_CLASSES: dict[str, Callable[..., Array]] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "notanumber": np.isnan,
    "number": lambda value: ~np.isnan(value),
}


def _classify(decoder: Decoder) -> Step:
    if class_ := decoder.take(*_CLASSES):
        return decoder.apply(_CLASSES[class_], "pred", decoder.type)
    raise decoder.unknown()


_TO_INTEGRAL: dict[str, Callable[..., Array]] = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def _to_integer(value: Array, source: str, target: str) -> Array:
    """Saturates. NaN gives 0, or the top bit alone where either side has 64 bits, as the PTX manual says."""
    limits = np.iinfo(TYPES[target])
    top_bit = limits.min or 1 << limits.bits - 1
    value = value.astype("f8")
    result = np.fmax(value, limits.min).astype(TYPES[target])
    result[value >= float(limits.max)] = limits.max
    result[np.isnan(value)] = top_bit if source == "f64" or limits.bits == 64 else 0
    return result


def _to_tf32(value: Array) -> Array:
    """Keeps 10 bits of the fraction, and rounds a tie away from zero."""
    return np.where(np.isnan(value), np.uint32(0x7FFFE000), value.view("u4") + 0x1000 & 0xFFFFE000)


def convert(decoder: Decoder) -> Step:
    """cvt, between any two types."""
    if len(decoder.types) != 2:
        raise decoder.unknown()
    target, source = decoder.types
    dtype = TYPES[target]
    if (target, source) == ("tf32", "f32") and decoder.take("rna"):
        return decoder.apply(_to_tf32, target, source)
    if target.endswith("x2"):
        decoder.take("rn")
        half = target.removesuffix("x2")
        return decoder.apply(lambda a, b: narrow(a, half).astype("u4") << 16 | narrow(b, half), target, source, source)
    if source not in FORMATS and target not in FORMATS:
        if decoder.take("sat"):
            low = max(np.iinfo(dtype).min, np.iinfo(TYPES[source]).min)
            high = min(np.iinfo(dtype).max, np.iinfo(TYPES[source]).max)
            return decoder.apply(lambda value: np.clip(value, low, high).astype(dtype), target, source)
        return decoder.apply(lambda value: value.astype(dtype), target, source)
    integral = _TO_INTEGRAL.get(decoder.take(*_TO_INTEGRAL), np.positive)
    if target not in FORMATS:
        decoder.take("sat")
        integral = _with_flags(decoder, integral)
        return decoder.apply(lambda value: _to_integer(integral(widen(value, source)), source, target), target, source)
    # NumPy rounds to the 16-bit formats in software, whatever the processor's mode.
    mode = decoder.take(*_ROUNDINGS) if target in ("f32", "f64") else decoder.take("rn")
    exact = _with_flags(decoder, integral) if source in FORMATS else lambda value: value
    through = "f8" if source not in FORMATS and target in ("f16", "bf16") else None
    function = rounded(lambda value: narrow(np.asarray(exact(widen(value, source)), through), target), mode)
    return decoder.apply(function, target, source)


INSTRUCTIONS: dict[str, Callable[[Decoder], Step]] = {**dict.fromkeys(_OPERATIONS, _arithmetic), "testp": _classify}
