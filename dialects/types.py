"""Element types, and the tensor type: `!tensor.of<f32[N, 64], "cuda:0", strides [1, N]>`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from xdsl.dialects import builtin
from xdsl.ir import Attribute, Data, SSAValue, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from kcompile.dialects import sizes, syntax
from kcompile.dialects.operations import Concrete
from kcompile.dialects.sizes import Size


class DType(StrEnum):
    """Kernels compute on the first ten. The others only pass between library calls."""

    BOOL = "bool"
    U8 = "u8"
    I8 = "i8"
    I16 = "i16"
    I32 = "i32"
    I64 = "i64"
    F16 = "f16"
    BF16 = "bf16"
    F32 = "f32"
    F64 = "f64"
    U16 = "u16"
    U32 = "u32"
    U64 = "u64"
    C32 = "c32"
    C64 = "c64"
    C128 = "c128"
    F8E4M3FN = "f8e4m3fn"
    F8E5M2 = "f8e5m2"

    @functools.cached_property
    def itemsize(self) -> int:
        return _FACTS[self][1]

    @property
    def torch_name(self) -> str:
        return _FACTS[self][0]

    @property
    def is_computable(self) -> bool:
        return self in _SCALAR_TYPES

    @functools.cached_property
    def is_float(self) -> bool:
        return self in (DType.F16, DType.BF16, DType.F32, DType.F64)

    @functools.cached_property
    def is_half(self) -> bool:
        return self in (DType.F16, DType.BF16)

    @functools.cached_property
    def is_signed(self) -> bool:
        """Whether this is a signed integer type."""
        return self in (DType.I8, DType.I16, DType.I32, DType.I64)

    @property
    def limits(self) -> tuple[syntax.Number, syntax.Number]:
        """The least and the greatest value."""
        if self.is_float:
            return float("-inf"), float("inf")
        if self is DType.BOOL:
            return False, True
        span = 1 << 8 * self.itemsize
        return (-span // 2, span // 2 - 1) if self.is_signed else (0, span - 1)

    @property
    def scalar_type(self) -> Attribute:
        """The type of one element as an SSA value."""
        return _SCALAR_TYPES[self]


_FACTS = {
    DType.BOOL: ("bool", 1),
    DType.U8: ("uint8", 1),
    DType.I8: ("int8", 1),
    DType.I16: ("int16", 2),
    DType.I32: ("int32", 4),
    DType.I64: ("int64", 8),
    DType.F16: ("float16", 2),
    DType.BF16: ("bfloat16", 2),
    DType.F32: ("float32", 4),
    DType.F64: ("float64", 8),
    DType.U16: ("uint16", 2),
    DType.U32: ("uint32", 4),
    DType.U64: ("uint64", 8),
    DType.C32: ("complex32", 4),
    DType.C64: ("complex64", 8),
    DType.C128: ("complex128", 16),
    DType.F8E4M3FN: ("float8_e4m3fn", 1),
    DType.F8E5M2: ("float8_e5m2", 1),
}
_SCALAR_TYPES: dict[DType, Attribute] = {
    DType.BOOL: builtin.i1,
    DType.U8: builtin.IntegerType(8, builtin.Signedness.UNSIGNED),
    DType.I8: builtin.i8,
    DType.I16: builtin.i16,
    DType.I32: builtin.i32,
    DType.I64: builtin.i64,
    DType.F16: builtin.f16,
    DType.BF16: builtin.bf16,
    DType.F32: builtin.f32,
    DType.F64: builtin.f64,
}
_DTYPES = {scalar_type: dtype for dtype, scalar_type in _SCALAR_TYPES.items()}
INDEX = builtin.IndexType()
"""The type of a loop variable or a bounded index: the only values that a coordinate may use."""
_BY_IDENTITY = {id(type): dtype for type, dtype in (*_DTYPES.items(), (INDEX, DType.I64))}
NUMBER_TYPES = (builtin.i1, builtin.i64, builtin.f64)
"""The types of Python's bool, int and float on the host."""
LAYOUTS = ("strided", "sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc")


def is_scalar(type: Attribute) -> bool:
    return type is not INDEX and (id(type) in _BY_IDENTITY or type in _DTYPES)


def dtype_of(value: SSAValue) -> DType:
    """The element type of a tensor, or the type of a scalar; an index is an i64."""
    type = value.type
    # Hashing a type, and asking for its class, are slow beside the rest of reading an op.
    if (known := _BY_IDENTITY.get(id(type))) is not None:
        return known
    if isinstance(type, TensorType):
        return type.dtype
    return DType.I64 if isinstance(type, builtin.IndexType) else _DTYPES[type]


def type_of(value: SSAValue) -> TensorType:
    type = value.type
    assert isinstance(type, TensorType)
    return type


@sizes.memoised
def _offset(coordinates: tuple[Size, ...], strides: tuple[Size, ...]) -> Size:
    return sizes.recombine(sum(at * stride for at, stride in zip(coordinates, strides, strict=True)))


def contiguous_strides(shape: Sequence[Size]) -> tuple[Size, ...]:
    return tuple(sizes.product(shape[dimension + 1 :]) for dimension in range(len(shape)))


class TensorFields(NamedTuple):
    dtype: DType
    shape: tuple[Size, ...]
    device: str
    strides: tuple[Size, ...] | None
    layout: str


@irdl_attr_definition
class TensorType(Data[TensorFields], TypeAttribute, metaclass=Concrete):
    """A tensor. Its strides, in elements, say how it lies in memory if it is ever stored; the default is row-major.

    The strides of a value that a kernel computes are those of a dense tensor, in any order of dimensions.
    """

    name = "tensor.of"

    @staticmethod
    def of(
        dtype: DType,
        shape: Sequence[Size],
        device: str = "cpu",
        strides: Sequence[Size] | None = None,
        layout: str = "strided",
    ) -> TensorType:
        return _tensor_type(dtype, tuple(shape), device, None if strides is None else tuple(strides), layout)

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.data.shape

    @property
    def device(self) -> str:
        return self.data.device

    @property
    def layout(self) -> str:
        return self.data.layout

    @functools.cached_property
    def strides(self) -> tuple[Size, ...]:
        return contiguous_strides(self.shape) if self.data.strides is None else self.data.strides

    @property
    def rank(self) -> int:
        return len(self.shape)

    @functools.cached_property
    def numel(self) -> Size:
        return sizes.product(self.shape)

    @functools.cached_property
    def is_dense(self) -> bool:
        """Whether the elements fill their memory, each once, in some order of the dimensions."""
        left = [(stride, size) for size, stride in zip(self.shape, self.strides, strict=True) if size != 1]
        return self.numel == 0 or sizes.span(left) is not None

    def offset(self, coordinates: Sequence[Size]) -> Size:
        """How many elements after the first one this element lies."""
        return _offset(tuple(coordinates), self.strides)

    def lies_like(self, other: TensorType) -> bool:
        """Whether both have the same elements at the same offsets."""
        return self.data[:3] == other.data[:3] and all(
            size == 1 or mine == theirs
            for size, mine, theirs in zip(self.shape, self.strides, other.strides, strict=True)
        )

    def verify(self) -> None:
        if any(isinstance(size, int) and size < 0 for size in self.shape):
            syntax.require(False, "a size cannot be negative")
        strides = self.data.strides
        syntax.require(strides is None or len(strides) == self.rank, "a tensor has one stride for each dimension")

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> TensorFields:
        with parser.in_angle_brackets():
            dtype = DType(parser.parse_keyword_in([dtype.value for dtype in DType]))
            shape = syntax.parse_sizes(parser)
            parser.parse_punctuation(",")
            device = parser.parse_identifier_or_str_literal()
            strides, layout = None, "strided"
            while parser.parse_optional_punctuation(","):
                if parser.parse_optional_keyword("strides"):
                    strides = syntax.parse_sizes(parser)
                else:
                    layout = parser.parse_keyword_in(LAYOUTS)
        return TensorFields(dtype, shape, device, None if strides == contiguous_strides(shape) else strides, layout)

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            printer.print_string(self.dtype)
            syntax.print_sizes(printer, self.shape)
            printer.print_string(", ")
            printer.print_identifier_or_string_literal(self.device)
            if self.data.strides is not None:
                printer.print_string(", strides ")
                syntax.print_sizes(printer, self.data.strides)
            if self.layout != "strided":
                printer.print_string(f", {self.layout}")


@sizes.memoised
def _tensor_type(
    dtype: DType, shape: tuple[Size, ...], device: str, strides: tuple[Size, ...] | None, layout: str
) -> TensorType:
    """Thousands of values have a few dozen types, and what follows from each is then worked out once."""
    return TensorType(
        TensorFields(dtype, shape, device, None if strides == contiguous_strides(shape) else strides, layout)
    )
