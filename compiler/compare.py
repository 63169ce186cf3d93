"""The one comparator: does a function do what eager torch does?

Both run on copies of the arguments, and must agree on the structure of the result, on dtypes, shapes and
values, on what happens to the inputs, on which tensors share memory and, if asked, on gradients. A value agrees
when it is within `torch.testing.assert_close` of eager's, or when its error against a float64 run is at most
twice eager's own largest.
"""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch
from torch import Tensor

# (rtol, atol), as in torch.testing.assert_close. Other dtypes must be equal.
TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
    torch.complex64: (1.3e-6, 1e-5),
    torch.complex128: (1e-7, 1e-7),
}


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Everything inside nested tuples, lists, dicts and dataclasses, each with the subscripts that reach it."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves(item, f"{path}[{key!r}]")
    elif isinstance(value, tuple | list):
        for position, item in enumerate(value):
            yield from leaves(item, f"{path}[{position}]")
    elif is_dataclass(value) and not isinstance(value, type):
        for field in fields(value):
            yield from leaves(getattr(value, field.name), f"{path}.{field.name}")
    else:
        yield path, value


def tensors(value: Any) -> list[Tensor]:
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, Tensor)]


def replicate(value: Any, *, device: str | None = None, widen: bool = False) -> Any:
    """A deep copy that keeps strides, offsets and overlap. It can move CPU tensors, and widen floats to float64."""
    storages: dict[tuple[int, torch.dtype], Tensor] = {}

    def replica(tensor: Tensor) -> Tensor:
        dtype = torch.float64 if widen and tensor.is_floating_point() else tensor.dtype
        place = device if device and tensor.is_cpu else tensor.device
        if _storage(tensor) is None or tensor.is_conj() or tensor.is_neg():
            result = tensor.detach().to(place, dtype, copy=True)
        else:
            key = (tensor.untyped_storage().data_ptr(), tensor.dtype)
            if key not in storages:
                storages[key] = _whole_storage(tensor).to(place, dtype, copy=True)
            memory = storages[key].untyped_storage()
            result = storages[key].new_empty(0).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
        if isinstance(tensor, torch.nn.Parameter):
            return torch.nn.Parameter(result, tensor.requires_grad)
        return result.requires_grad_(tensor.requires_grad)

    return copy.deepcopy(value, {id(tensor): replica(tensor) for tensor in tensors(value)})


def _storage(tensor: Tensor) -> int | None:
    """The address of the memory behind a tensor, if it has any."""
    if tensor.layout != torch.strided or tensor.is_meta or not tensor.numel():
        return None
    return tensor.untyped_storage().data_ptr()


def _whole_storage(tensor: Tensor) -> Tensor:
    count = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.detach().as_strided((count,), (1,), 0)


@dataclass
class Outcome:
    """What one call left behind: its results, its arguments afterwards and its gradients, by name."""

    values: dict[str, Any]
    results: list[str]


def observe(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    owner: object,
    grad: bool,
    widen: bool = False,
) -> Outcome:
    """Call `fn` on copies of the arguments, with torch's generators at a fixed seed.

    If `owner` is a module, its parameters and buffers count as inputs too, and get their values back afterwards.
    """
    module = owner if isinstance(owner, torch.nn.Module) else torch.nn.Module()
    state = copy.deepcopy(module.state_dict())
    args, kwargs = replicate((tuple(args), dict(kwargs)), widen=widen)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        result = fn(*args, **kwargs)
    results = dict(leaves(result, "result"))
    arguments = dict(leaves(args, "args")) | dict(leaves(kwargs, "kwargs"))
    arguments = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    owned = {f"self.{name}": tensor for name, tensor in (*module.named_parameters(), *module.named_buffers())}
    gradients = _gradients(tensors(result), arguments | owned) if grad else {}
    owned = {name: tensor.detach().clone() for name, tensor in owned.items()}
    module.load_state_dict(state)
    return Outcome(results | arguments | owned | gradients, list(results))


def cotangent(result: Tensor, position: int) -> Tensor:
    """A repeatable gradient for a result. Its values are exact in every float dtype."""
    generator = torch.Generator().manual_seed(position)
    return (torch.randint(-64, 65, result.shape, generator=generator) / 32).to(result.device, result.dtype)


def _gradients(results: list[Tensor], inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    wanted = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
    outputs = {position: result.to_dense() for position, result in enumerate(results) if result.requires_grad}
    if not wanted or not outputs:
        return {}
    cotangents = [cotangent(output, position) for position, output in outputs.items()]
    found = torch.autograd.grad(list(outputs.values()), list(wanted.values()), cotangents, allow_unused=True)
    return {
        f"gradient of {name}": (torch.zeros_like(tensor) if gradient is None else gradient).detach()
        for (name, tensor), gradient in zip(wanted.items(), found, strict=True)
    }


def _observe_in_float64(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], grad: bool
) -> dict[str, Any]:
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        wide = copy.deepcopy(fn).double() if isinstance(fn, torch.nn.Module) else fn
        return observe(wide, args, kwargs, wide, grad, widen=True).values
    except (RuntimeError, TypeError, ValueError, IndexError):
        # The function insists on its own dtypes, so only closeness to eager counts.
        return {}
    finally:
        torch.set_default_dtype(default)


def differences(
    eager: Callable[..., Any],
    candidate: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    tol: float | None = None,
    grad: bool = False,
) -> list[str]:
    """Each way in which `candidate` differs from `eager` on these arguments, which are left untouched.

    A `tol` replaces the default rule, as both rtol and atol; 0 also compares the signs of zeros.
    If `eager` is a module, `candidate` is expected to use that module's parameters and buffers.
    """
    kwargs = kwargs or {}
    expected = observe(eager, args, kwargs, eager, grad)
    actual = observe(candidate, args, kwargs, eager, grad)
    if actual.results != expected.results:
        return [f"the result holds {actual.results}, eager's holds {expected.results}"]
    exact = functools.cache(lambda: _observe_in_float64(eager, args, kwargs, grad))

    found = []
    for name, theirs in expected.values.items():
        if name not in actual.values:
            found.append(f"{name} is missing")
        elif fault := _difference(actual.values[name], theirs, tol, lambda name=name: exact().get(name)):  # type: ignore[misc]
            found.append(f"{name} {fault}")
    return found or [*_aliasing_differences(actual, expected), *_stray_writes(actual, expected)]


def _difference(ours: Any, theirs: Any, tol: float | None, exact: Callable[[], Any]) -> str | None:
    if not isinstance(theirs, Tensor):
        if type(ours) is not type(theirs):
            return f"is a {type(ours).__name__}, eager's is a {type(theirs).__name__}"
        if isinstance(theirs, float):
            # A Python float usually comes from `.item()` of a float32 tensor.
            return _value_difference(torch.tensor(ours), torch.tensor(theirs), tol, lambda: None)
        comparable = type(theirs).__eq__ is not object.__eq__
        return f"is {ours!r}, eager's is {theirs!r}" if comparable and ours != theirs else None
    if not isinstance(ours, Tensor):
        return f"is a {type(ours).__name__}, eager's is a tensor"
    for attribute in ("dtype", "shape", "device", "layout", "requires_grad"):
        if getattr(ours, attribute) != getattr(theirs, attribute):
            return f"has {attribute} {getattr(ours, attribute)}, eager's has {getattr(theirs, attribute)}"
    return None if theirs.is_meta else _value_difference(ours.detach(), theirs.detach(), tol, exact)


def _value_difference(ours: Tensor, theirs: Tensor, tol: float | None, exact: Callable[[], Any]) -> str | None:
    if theirs.layout != torch.strided:
        if _same_sparse_parts(ours, theirs):
            return None
        ours, theirs = ours.to_dense(), theirs.to_dense()
    if theirs.dtype not in TOLERANCES:
        wrong = ours != theirs
    elif tol is not None:
        wrong = ~torch.isclose(ours, theirs, tol, tol, equal_nan=True)
        if tol == 0 and theirs.is_floating_point():
            wrong |= (theirs == 0) & (ours.signbit() != theirs.signbit())
    elif torch.equal(ours, theirs):
        return None
    else:
        wrong = ~torch.isclose(ours, theirs, *TOLERANCES[theirs.dtype], equal_nan=True)
        if wrong.any():
            wrong &= ~_as_accurate(ours, theirs, exact())
    if not wrong.any():
        return None
    first = tuple(wrong.nonzero()[0].tolist())
    return (
        f"differs in {int(wrong.sum())} of {wrong.numel()} elements, first at {list(first)}: "
        f"{ours[first].item()!r}, eager's is {theirs[first].item()!r}"
    )


def _same_sparse_parts(ours: Tensor, theirs: Tensor) -> bool:
    """Spares a large sparse input, which nearly always is untouched, from being made dense."""
    ours, theirs = ours.to_sparse_coo().coalesce(), theirs.to_sparse_coo().coalesce()
    return torch.equal(ours.indices(), theirs.indices()) and torch.equal(ours.values(), theirs.values())


def _as_accurate(ours: Tensor, theirs: Tensor, exact: Any) -> Tensor:
    """Where our error against the float64 run is at most twice eager's largest."""
    if not isinstance(exact, Tensor) or exact.shape != theirs.shape:
        return torch.zeros_like(ours, dtype=torch.bool)
    exact = exact.detach().to_dense().to(torch.complex128 if exact.is_complex() else torch.float64)
    finite = theirs.isfinite() & exact.isfinite()
    allowed = 2 * torch.where(finite, (theirs - exact).abs(), 0).max()
    return finite & ((ours - exact).abs() <= allowed)


def _geometry(tensor: Tensor) -> tuple[int, ...]:
    return tuple(stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1)


def _aliasing_differences(actual: Outcome, expected: Outcome) -> Iterator[str]:
    def relation(outcome: Outcome, first: str, second: str) -> str:
        a, b = outcome.values[first], outcome.values[second]
        if _storage(a) != _storage(b):
            return "shares no memory"
        return f"shares memory at byte {a.data_ptr() - b.data_ptr()} with strides {_geometry(a)}"

    names = [
        name
        for name, value in expected.values.items()
        if isinstance(value, Tensor) and _storage(value) and not name.startswith("gradient")
    ]
    for first, second in itertools.combinations(names, 2):
        if first in expected.results:
            ours, theirs = relation(actual, first, second), relation(expected, first, second)
            if ours != theirs:
                yield f"against {second}, {first} {ours}; eager's {theirs}"


def _stray_writes(actual: Outcome, expected: Outcome) -> Iterator[str]:
    """Changes to the memory that lies around and between the elements of the arguments."""
    arguments = {
        name: value
        for name, value in expected.values.items()
        if name.startswith(("args", "kwargs")) and _storage(value)
    }
    for name, theirs in arguments.items():
        whole, ours = _whole_storage(theirs), _whole_storage(actual.values[name])
        if (theirs.is_contiguous() and whole.numel() == theirs.numel()) or ours.shape != whole.shape:
            continue
        changed = (ours != whole) & (whole == whole)
        for other in arguments.values():
            if _storage(other) == _storage(theirs) and other.dtype == theirs.dtype:
                changed.as_strided(other.shape, other.stride(), other.storage_offset()).fill_(False)
        if changed.any():
            yield f"the memory around {name} was overwritten in {int(changed.sum())} places"
