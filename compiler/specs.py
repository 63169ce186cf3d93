"""Arguments without data, for `emit` and `explain`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from kcompile.errors import message
from kcompile.options import OptionError

_DTYPES = {
    "bool": torch.bool,
    "u8": torch.uint8,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
    "c64": torch.complex64,
    "c128": torch.complex128,
}
_LAYOUTS = {
    str(layout).removeprefix("torch."): layout for layout in (torch.strided, torch.sparse_coo, torch.sparse_csr)
}
_FORM = re.compile(r"\s*(\w+)\s*\[([^\[\]]*)\]\s*", re.ASCII)
_SIZE = re.compile(r"\d{1,18}|[A-Za-z_]\w*", re.ASCII)


@dataclass(frozen=True)
class Spec:
    dtype: torch.dtype
    sizes: tuple[int | str, ...]
    device: torch.device | None  # None: the CPU, or the target if no argument names another device
    layout: torch.layout = torch.strided
    strides: tuple[int | str, ...] | None = None
    requires_grad: bool = False


def spec(
    text: str,
    *,
    device: str | torch.device | None = None,
    layout: str | torch.layout = torch.strided,
    strides: Sequence[int | str] | None = None,
    requires_grad: bool = False,
) -> Spec:
    """A tensor argument such as "f32[1024,64]". A size may be a name, as in "i64[E]": equal names are equal sizes."""

    def refuse(problem: str) -> OptionError:
        return OptionError(
            message(f"bad spec {text!r}: {problem}", details=["A spec looks like f32[1024,64] or i64[E]."])
        )

    def parse(items: Sequence[object]) -> tuple[int | str, ...]:
        words = [str(item).strip() for item in items]
        if wrong := [word for word in words if not _SIZE.fullmatch(word)]:
            raise refuse(f"{wrong[0]!r} is neither a whole number nor a name")
        return tuple(int(word) if word.isdigit() else word for word in words)

    form = _FORM.fullmatch(text) if isinstance(text, str) else None
    if form is None:
        raise refuse("expected a dtype, then sizes in square brackets")
    dtype = _DTYPES.get(form[1]) or next((d for d in _DTYPES.values() if str(d) == f"torch.{form[1]}"), None)
    if dtype is None:
        raise refuse(f"the dtype must be one of {', '.join(_DTYPES)}")
    sizes = parse(form[2].split(",") if form[2].strip() else [])
    if strides is not None and len(strides) != len(sizes):
        raise refuse(f"it has {len(sizes)} sizes but {len(strides)} strides")
    if requires_grad and not (dtype.is_floating_point or dtype.is_complex):
        raise refuse("only floating-point tensors can require a gradient")
    known_layout = _LAYOUTS.get(str(layout).removeprefix("torch.")) or _LAYOUTS.get(f"sparse_{layout}")
    if known_layout is None:
        raise refuse(f"the layout must be one of {', '.join(_LAYOUTS)}")
    try:
        place = None if device is None else torch.device(device)
    except (RuntimeError, TypeError):
        raise refuse(f"{device!r} is not a device") from None
    place = torch.device("cuda", place.index or 0) if place and place.type == "cuda" else place
    return Spec(dtype, sizes, place, known_layout, None if strides is None else parse(strides), requires_grad)
