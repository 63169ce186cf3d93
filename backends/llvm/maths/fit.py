"""Fits the polynomials of the maths routines, and writes coefficients.py.

Run it as `python -m kcompile.backends.llvm.maths.fit`, then `ruff format`. Each polynomial gets the lowest degree
that keeps its share of the routine's error under a fraction of an ulp. Coefficients are rounded one at a time,
lowest first, and the rest fitted again to make up for it.
"""

from __future__ import annotations

import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import mpmath as mp
import numpy as np

from kcompile.backends.llvm.maths.builder import rounded

_POINTS = 300
_HALF_ULP = {"f32": 2.0**-24, "f64": 2.0**-53}


class Fit(NamedTuple):
    """P(t) ≈ target(t) on an interval. An error in P times weight(t) is the relative error of the routine."""

    target: Callable[[Any], Any]
    interval: tuple[float, float]
    weight: Callable[[Any], Any] | None = None  # By default, the relative error of P.
    dtypes: tuple[str, ...] = ("f32", "f64")
    half_ulps: float = 0.5


def _odd_tail(function: Callable[[Any], Any], limit: float) -> Fit:
    """function(x) = x + x³·P(x²)."""
    return Fit(lambda s: (function(mp.sqrt(s)) / mp.sqrt(s) - 1) / s, (0, limit**2), lambda s: s)


def _scaled_erfc(t: Any) -> Any:
    a = 2 * (1 + t) / (1 - t)
    return mp.erfc(a) * mp.exp(a * a) * (1 + 2 * a)


def _erfinv_ratio(w: Any) -> Any:
    x = mp.sqrt(-mp.expm1(-w))
    return mp.erfinv(x) / x


def _stirling_remainder(s: Any) -> Any:
    a = 1 / mp.sqrt(s)
    return a * (mp.loggamma(a) - (a - 0.5) * mp.log(a) + a - mp.log(2 * mp.pi) / 2)


_F32, _F64 = ("f32",), ("f64",)
_EIGHTH_TURN = 0.8  # A little over π/4, as the reduction is not exact.

FITS = [
    ("exp", Fit(lambda r: (mp.expm1(r) - r) / r**2, (-0.347, 0.347), lambda r: r * r / mp.expm1(r))),
    ("exp2", Fit(lambda r: (2**r - 1) / r, (-0.5, 0.5))),
    ("sinh", _odd_tail(mp.sinh, 1)),
    ("log", Fit(lambda f: (mp.log1p(f) - f) / f**2, (-0.25, 0.5), lambda f: f * f / mp.log1p(f), _F32, 0.6)),
    # 2·atanh(x) = 2x + 2x³/3 + x⁵·P(x²), to the 64 bits that pow needs.
    (
        "atanh",
        Fit(lambda s: (2 * mp.atanh(s**0.5) / s**0.5 - 2 - 2 * s / 3) / s**2, (0, 0.04), lambda s: s * s, _F64, 1e-3),
    ),
    ("sin", _odd_tail(mp.sin, _EIGHTH_TURN)),
    ("cos", Fit(lambda s: (mp.cos(mp.sqrt(s)) - 1) / s, (0, _EIGHTH_TURN**2), lambda s: s, half_ulps=0.3)),
    ("asin", _odd_tail(mp.asin, 0.5)),
    ("atan", _odd_tail(mp.atan, 1)),
    ("erf_exponent", Fit(lambda a: mp.log(mp.erfc(a), 2) / a, (0, 4), lambda a: a * mp.erfc(a) / mp.erf(a), _F32, 1.5)),
    ("erf", Fit(lambda s: mp.erf(mp.sqrt(s)) / mp.sqrt(s) - 1, (0, 1), lambda s: 1, _F64)),
    ("erfc", Fit(_scaled_erfc, (-1, 0.7), dtypes=_F32)),
    ("erfc", Fit(_scaled_erfc, (-1, 0.87), dtypes=_F64)),
    ("erfinv_centre", Fit(lambda t: _erfinv_ratio(t + 2), (-2, 2))),
    ("erfinv_tail", Fit(lambda t: _erfinv_ratio((t + 3.5) ** 2), (-1.5, 0.5), dtypes=_F32)),
    ("erfinv_tail", Fit(lambda t: _erfinv_ratio((t + 3.5) ** 2), (-1.5, 2.51), dtypes=_F64)),
    ("lgamma", Fit(lambda t: mp.loggamma(2 + t) / t, (-0.5, 0.5), dtypes=_F64)),
    ("stirling", Fit(_stirling_remainder, (0, 1 / 64), lambda s: mp.sqrt(s) / 8, _F64)),
]


class _Samples:
    """A fit's target at Chebyshev points. Residuals are exact, and only the corrections are solved in float64."""

    def __init__(self, fit: Fit) -> None:
        low, high = fit.interval
        self.points = [low + (high - low) * mp.sinpi(mp.mpf(2 * k + 1) / (4 * _POINTS)) ** 2 for k in range(_POINTS)]
        self.targets = [fit.target(point) for point in self.points]
        weights = [fit.weight(point) for point in self.points] if fit.weight else [1 / y for y in self.targets]
        self.weights = np.abs(np.array(weights, dtype=float))

    def errors(self, coefficients: list[Any]) -> np.ndarray:
        residuals = [y - mp.polyval(coefficients[::-1], t) for t, y in zip(self.points, self.targets, strict=True)]
        return np.array(residuals, dtype=float) * self.weights

    def improve(self, coefficients: list[Any], first_free: int) -> None:
        """Lawson's algorithm: least squares, with more and more emphasis on the worst points."""
        errors = self.errors(coefficients)
        basis = np.array(self.points, dtype=float)[:, None] ** np.arange(first_free, len(coefficients))
        basis *= self.weights[:, None]
        norms = np.linalg.norm(basis, axis=0)
        emphasis = np.ones(_POINTS)
        for _ in range(20):
            root = np.sqrt(emphasis / emphasis.sum())
            step = np.linalg.lstsq(basis / norms * root[:, None], errors * root, rcond=1e-15)[0] / norms
            emphasis *= np.abs(errors - basis @ step) / np.abs(errors).max() + 1e-12
        for power, change in enumerate(step, first_free):
            coefficients[power] += float(change)

    def polynomial(self, dtype: str, tolerance: float) -> list[float]:
        coefficients: list[Any] = []
        while not coefficients or np.abs(self.errors(coefficients)).max() > tolerance:
            coefficients.append(mp.mpf(0))
            self.improve(coefficients, 0)
        for power in range(len(coefficients)):
            self.improve(coefficients, power)
            coefficients[power] = mp.mpf(rounded(float(coefficients[power]), dtype))
        return [float(coefficient) for coefficient in coefficients]


def main() -> None:
    with mp.workprec(1300):
        lines = [
            '"""Constants and polynomial coefficients, lowest power first. Written by fit.py: do not edit."""',
            "from fractions import Fraction",
            *(
                f'{name} = Fraction("{mp.nstr(value, 60)}")'
                for name, value in [("PI", +mp.pi), ("LN2", mp.log(2)), ("LN10", mp.log(10))]
            ),
            "# The first 1216 bits after the point.\nTWO_OVER_PI_BITS = int(",
            *(f'"{row}"' for row in textwrap.wrap(f"{int(mp.ldexp(2 / mp.pi, 1216)):x}", 76)),
            ", 16)\n# fmt: off\nPOLYNOMIALS: dict[tuple[str, str], list[float]] = {",
        ]
    mp.mp.prec = 200
    for name, fit in FITS:
        samples = _Samples(fit)
        for dtype in fit.dtypes:
            coefficients = samples.polynomial(dtype, fit.half_ulps * _HALF_ULP[dtype])
            error = np.abs(samples.errors(coefficients)).max() / _HALF_ULP[dtype]
            print(f"{name} {dtype}: degree {len(coefficients) - 1}, error {error:.2g} half ulp")
            text = ", ".join(f"{c:.9g}" if dtype == "f32" else repr(c) for c in coefficients) + ","
            lines += [f'    ("{name}", "{dtype}"): [', *(" " * 8 + row for row in textwrap.wrap(text, 110)), "    ],"]
    Path(__file__).with_name("coefficients.py").write_text("\n".join([*lines, "}", "# fmt: on", ""]))


if __name__ == "__main__":
    main()
