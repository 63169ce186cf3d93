"""Broadcasting a size from data that turns out to be 1.

torch's shape rules take such a size not to be 1, and require it to equal the size that it meets. So each entry of
`RULES` first stretches the operand: it reads element `i`, or element 0 for every `i` if the size is 1. This happens
above autograd, whose own rules make the same assumption. Sizes that are sure to be equal are left as they are.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kcompile.trace import private
from kcompile.trace.graph import Node, Value
from kcompile.trace.recorder import active
from kcompile.trace.symbols import SYMBOLIC, is_unbacked
from kcompile.trees import leaves, mapped

aten = torch.ops.aten

_MASKS = (torch.bool, torch.uint8)
_DEEPEST = 8  # how many ops back two computations of a size are compared; a mask is seldom more than three


def _recipe(item: Any, depth: int) -> Hashable:
    """Equal for two operands that are computed alike, as when `x > 0` is written twice."""
    if isinstance(item, list | tuple):
        return tuple(_recipe(part, depth) for part in item)
    if not isinstance(item, Value):
        return item.node.expr if isinstance(item, SYMBOLIC) else repr(item)
    node = item.node
    return (_node_recipe(node, depth - 1), node.values.index(item)) if node and depth else item


def _node_recipe(node: Node, depth: int) -> Hashable:
    if getattr(node.target, "namespace", None) != "aten" or node.is_random:
        return node
    return node.target, _recipe((node.args, sorted(node.kwargs.items())), depth)


def _origin(symbol: Any) -> Hashable:
    """Equal for two symbols that are sure to have one value."""
    scope: Any = active().scope
    while scope is not None and symbol not in scope.definitions:
        scope = scope.parent
    if scope is None or len((node := scope.definitions[symbol]).binds) != 1:
        return symbol
    masks = node.operands if node.target is aten.nonzero.default else node.operands[1:]
    is_masked = node.target is aten.index.Tensor and len(masks) == 1 and masks[0].meta.dtype in _MASKS
    if is_masked or node.target is aten.nonzero.default:
        return "count", _recipe(masks[0], _DEEPEST)
    return _node_recipe(node, _DEEPEST)


def _are_equal(first: Any, second: Any) -> bool:
    if private.statically_known_true(first == second):
        return True
    if not is_unbacked(first) or not is_unbacked(second):
        return False
    difference = first.node.expr - second.node.expr
    chosen: dict[Hashable, Any] = {}
    same = {symbol: chosen.setdefault(_origin(symbol), symbol) for symbol in difference.free_symbols}
    return bool(difference.xreplace(same) == 0)


def _may_be_one(size: Any) -> bool:
    return is_unbacked(size) and not private.statically_known_true(size != 1)


def _is_one(size: Any) -> bool:
    return not is_unbacked(size) and bool(size == 1)


def _repeated(x: Tensor, dim: int, length: Any) -> Tensor:
    step = active().bound(torch.sym_ite(x.size(dim) == 1, 0, 1))
    return x.index_select(dim, torch.arange(length, device=x.device) * step)


class _Stretch(torch.autograd.Function):
    """The gradient of a gather is a scatter, which would fuse with nothing. `dim` counts from the end."""

    generate_vmap_rule = True
    forward = staticmethod(_repeated)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, ctx.dim, ctx.length = inputs
        ctx.size = x.size(ctx.dim)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        dim, is_one = ctx.dim, ctx.size == 1
        repeats = active().bound(ctx.length * torch.sym_ite(is_one, 1, 0))
        summed = cotangent.narrow(dim, 0, repeats).sum(dim, keepdim=True)
        each = F.pad(cotangent, [0, 0] * (-dim - 1) + [0, 1]).narrow(dim, 0, ctx.size)
        return torch.where(torch.full((), is_one, dtype=torch.bool, device=each.device), summed, each), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        return _repeated(tangent, ctx.dim, ctx.length)


def stretched(x: Any, shape: Sequence[Any]) -> Any:
    """`x`, with the size in `shape` wherever its own may be 1. Both are aligned at the end, and -1 changes nothing."""
    if not isinstance(x, Tensor):
        return x
    for dim in range(-min(x.dim(), len(shape)), 0):
        size, length = x.size(dim), shape[dim]
        if _may_be_one(size) and (is_unbacked(length) or length not in (-1, 1)) and not _are_equal(size, length):
            complaint = "a size that comes from data is neither 1 nor the size that it must broadcast with"
            active().require((size == length) | (size == 1), RuntimeError, complaint)
            x = _Stretch.apply(x, dim, length)
    return x


def _common_size(sizes: Sequence[Any]) -> Any:
    sizes = [size for size in sizes if not _is_one(size)]
    fixed = next((size for size in sizes if not _may_be_one(size)), None)
    if fixed is not None or not sizes:
        return 1 if fixed is None else fixed

    def either(first: Any, second: Any) -> Any:
        return first if _are_equal(first, second) else active().bound(torch.sym_ite(first == 1, second, first))

    return functools.reduce(either, sizes)


def _together(operands: Any, kept: int = 0) -> Any:
    """The tensors among these broadcast with each other, but for their last `kept` dimensions."""
    shapes = [item.shape for item in leaves(operands) if isinstance(item, Tensor)]
    if len(shapes) < 2 or not active().symbols.in_use or not any(map(_may_be_one, leaves(shapes))):
        return operands
    dims = range(-max(map(len, shapes)), -kept)
    common = [_common_size([shape[dim] for shape in shapes if len(shape) >= -dim]) for dim in dims]
    return mapped(lambda item: stretched(item, common + [-1] * kept), operands)


def _broadcasting(function: Any, *args: Any, kept: int = 0, **kwargs: Any) -> Any:
    written = {"out": kwargs.pop("out")} if "out" in kwargs else {}
    args, kwargs = _together((args, kwargs), kept)
    return function(*args, **kwargs, **written)


def _into_the_first(function: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = mapped(lambda item: stretched(item, tensor.shape), (args, kwargs))
    return function(tensor, *args, **kwargs)


def _as_views(olds: Sequence[Any], news: Sequence[Any]) -> None:
    """Eager's would share memory. These do not, so neither may be read once the other is written."""
    recorder = active()
    for old, new in zip(olds, news, strict=True):
        if new is not old:
            first, second = (recorder.alias(private.physical(item)).storage for item in (old, new))
            first.possible_aliases[second] = second.possible_aliases[first] = None


def _expanding(function: Any, *args: Any, **kwargs: Any) -> Tensor:
    if not args:
        args = (kwargs.pop("input"),)
    tensor, *sizes = leaves((args, kwargs.get("size", kwargs.get("other", ()))))
    longer = stretched(tensor, sizes[0].shape if function is Tensor.expand_as and sizes else sizes)
    _as_views([tensor], [longer])
    return function(longer, *args[1:], **kwargs)


def _broadcast_tensors(function: Any, *tensors: Tensor) -> Any:
    longer = _together(tensors)
    _as_views(tensors, longer)
    return function(*longer)


def within(rule: Callable[..., Any]) -> Callable[..., Any]:
    """A rule for subscripts whose own indexing broadcasts."""
    return lambda function, *args: rule(functools.partial(_subscripted, function), *args)


def _subscripted(function: Any, tensor: Tensor, index: Any, *value: Any) -> Any:
    """`tensor[index]` or `tensor[index] = value`, in which integer tensors broadcast, as does the value."""
    items = list(index) if type(index) is tuple else [index]
    places = [at for at, item in enumerate(items) if isinstance(item, Tensor) and item.dtype not in _MASKS]
    for at, longer in zip(places, _together([items[at] for at in places]), strict=True):
        items[at] = longer
    index = tuple(items) if type(index) is tuple else items[0]
    if value and isinstance(value[0], Tensor) and any(map(_may_be_one, value[0].shape)):
        # A gather would be kept for the check of its indices. Only a mask or a slice can make a new size.
        is_plain = all(at in places or item is ... or _is_whole(item) for at, item in enumerate(items))
        with torch.no_grad(), active().paused() if is_plain else contextlib.nullcontext():
            shape = tensor[index].shape
        value = (stretched(value[0], shape),)
    return function(tensor, index, *value)


def _is_whole(item: Any) -> bool:
    return isinstance(item, slice) and item.start is item.stop is item.step is None


_NAMES = """
add addcdiv addcmul allclose arctan2 atan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor
clamp clamp_max clamp_min clip complex copy copysign cosine_similarity cross dist div divide eq float_power floor_divide
fmax fmin fmod gcd ge greater greater_equal gt heaviside hypot igamma igammac isclose lcm ldexp le lerp less less_equal
logaddexp logaddexp2 logical_and logical_or logical_xor lt masked_fill masked_select max maximum min minimum mul
multiply ne nextafter not_equal pairwise_distance polar pow remainder rsub sub subtract true_divide where xlog1py xlogy
zeta
""".split()
_OPERATORS = "add and eq floordiv ge gt le lshift lt mod mul ne or pow rshift sub truediv xor".split()
_LOSSES = [F.huber_loss, F.kl_div, F.l1_loss, F.mse_loss, F.smooth_l1_loss]


def _found(owners: Sequence[Any], names: Sequence[str], form: str) -> list[Any]:
    return [getattr(owner, name) for owner in owners for name in map(form.format, names) if hasattr(owner, name)]


RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(_found([torch, Tensor, torch.special, torch.linalg], _NAMES, "{}"), _broadcasting),
    **dict.fromkeys([*_found([Tensor], _OPERATORS, "__{}__"), *_LOSSES], _broadcasting),
    **dict.fromkeys([*_found([Tensor], _NAMES, "{}_"), *_found([Tensor], _OPERATORS, "__i{}__")], _into_the_first),
    **dict.fromkeys([torch.matmul, Tensor.matmul, Tensor.__matmul__], functools.partial(_broadcasting, kept=2)),
    **dict.fromkeys([Tensor.expand, Tensor.expand_as, Tensor.broadcast_to, torch.broadcast_to], _expanding),
    torch.broadcast_tensors: _broadcast_tensors,
}
