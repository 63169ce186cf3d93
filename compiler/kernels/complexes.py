"""Complex numbers in the variables of scalar code, as pairs of floats. Tensors of them are not available."""

from __future__ import annotations

import ast
import functools
from dataclasses import dataclass
from typing import Any

from kcompile.kernels import values
from kcompile.kernels.values import Checker, Construct, Refusal, Scalar, on_floats, truth

_LARGEST_POWER = 32


@dataclass(frozen=True)
class Complex(Construct):
    DESCRIPTION = "a complex number"

    real: Scalar
    imag: Scalar

    @staticmethod
    def of(real: Any = 0, imag: Any = 0) -> Complex:
        if isinstance(real, Complex | complex) and imag == 0:
            real, imag = real.real, real.imag
        return Complex(values.as_float(real), values.as_float(imag))

    @property
    def parts(self) -> tuple[Scalar, Scalar]:
        return self.real, self.imag

    def conjugate(self) -> Complex:
        return Complex(self.real, on_floats("neg", self.imag))

    def operate(self, checker: Checker, kind: type[ast.AST], *operands: Any) -> Any:
        if kind is ast.Pow:
            return _power(*operands)
        numbers = [*map(Complex.of, operands)]
        if kind in (ast.Mult, ast.Div):
            return (_product if kind is ast.Mult else _quotient)(*numbers)
        if kind not in (ast.Add, ast.Sub, ast.USub, ast.UAdd, ast.Eq, ast.NotEq):
            raise Refusal("this operator does not take complex numbers")
        real, imag = (values.operate(checker, kind, *parts) for parts in zip(*(z.parts for z in numbers), strict=True))
        if kind in (ast.Eq, ast.NotEq):
            return Scalar(truth(real) & truth(imag) if kind is ast.Eq else truth(real) | truth(imag))
        return Complex(real, imag)


def _product(left: Complex, right: Complex) -> Complex:
    parts = (*left.parts, *right.parts)
    return Complex(
        on_floats(lambda a, b, c, d: a * c - b * d, *parts), on_floats(lambda a, b, c, d: a * d + b * c, *parts)
    )


def _quotient(left: Complex, right: Complex) -> Complex:
    """Divides by the modulus twice, since its square overflows sooner."""
    modulus = on_floats("hypot", *right.parts)

    def shrunk(number: Complex) -> Complex:
        return Complex(*(on_floats("div", part, modulus) for part in number.parts))

    return _product(shrunk(left), shrunk(right.conjugate()))


def _power(base: Any, exponent: Any) -> Complex:
    if not isinstance(exponent, int | float) or not abs(exponent) <= _LARGEST_POWER or exponent % 1:
        raise Refusal(f"the power of a complex number must be a whole constant, up to {_LARGEST_POWER}")
    product = functools.reduce(_product, [base] * int(abs(exponent))) if exponent else Complex.of(1)
    return _quotient(Complex.of(1), product) if exponent < 0 else product
