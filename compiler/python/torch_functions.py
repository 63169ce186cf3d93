"""What the interpreter does where torch meets Python: hooks, gradients, custom Functions, subclasses and TorchScript.

The ops themselves run on fake tensors, under the recorder.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from kcompile.errors import CompileError
from kcompile.python import objects, paths, protocols, torchscript
from kcompile.python.collecting import Collected, joining, stacking_rows
from kcompile.python.frames import Frame, machine
from kcompile.python.inputs import Lifted
from kcompile.python.layout import layout_of
from kcompile.python.outside import Handover, concrete, observed
from kcompile.python.session import UNSEEN, Escape, Interrupt, Region, Tail, Why, call, instead, session
from kcompile.python.world import DELETED
from kcompile.trace import generators, private, transformer
from kcompile.trace.recorder import active, requires_grad
from kcompile.trace.symbols import SYMBOLIC
from kcompile.trace.user_code import Author, author_of
from kcompile.trees import leaves

_CHECKPOINT_OPTIONS = frozenset(inspect.signature(checkpoint).parameters)
_OF_THE_REAL_TENSOR = {
    "_version",
    "_base",
    "retains_grad",
    "_backward_hooks",
    "_post_accumulate_grad_hooks",
    "output_nr",
}
_FUNCTION_METHODS = ("forward", "setup_context", "backward", "vjp", "vmap", "jvp")


def run(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls one of torch's functions."""
    tracing, name = session(), getattr(function, "__name__", "")
    if args and isinstance(args[0], Tensor) and getattr(Tensor, name, None) is function:
        function = getattr(type(args[0]), name)  # a fake tensor has its own `tolist`
    if name.startswith("quantize_per"):
        raise active().refusal("quantized tensors cannot be compiled")
    if private.takes_tensors_unannounced(function):
        args, kwargs = private.tree_map_only(Tensor, active().adopt, Handover(True, True).plain((tuple(args), kwargs)))
    try:
        result = Handover(keeps_symbols=True, wraps=True).call(function, args, kwargs)
    except Exception as error:
        if private.lacks_fake(function, error):
            tracing.eagerly(str(getattr(error, "func", function)), Why.ASKED, is_clean=False)
        raise
    if tracing.inputs.has_subclasses:
        _keep_subclass([item for item in leaves((args, kwargs)) if isinstance(item, Tensor)], result)
    return result


def _keep_subclass(operands: list[Tensor], result: Any) -> None:
    kinds = [
        kind
        for kind in map(objects.type_of, operands)
        if kind is not Tensor and not issubclass(kind, torch.nn.Parameter)
    ]
    for item in leaves(result) if kinds else ():
        if isinstance(item, Tensor) and all(item is not operand for operand in operands):
            session().world.kinds[id(item)] = item, max(kinds, key=lambda kind: len(kind.__mro__))


def _as_subclass(tensor: Tensor, kind: type) -> Tensor:
    if private.overrides_ops(kind):
        raise active().refusal(
            f"{kind.__name__} is a subclass of Tensor that changes what ops do, which cannot be compiled"
        )
    view, session().inputs.has_subclasses = tensor.view_as(tensor), True
    session().world.kinds[id(view)] = view, kind
    return view


def exactly(name: str) -> Callable[..., Any]:
    """For what only a real tensor, or the real library, can do."""
    return lambda *args, **kwargs: session().eagerly(name)


# ---- autograd


def _new_parameter(*args: Any, **kwargs: Any) -> None:
    """It has to be a real leaf. The layer that is being built around it is built for real too, in one region."""
    tracing = session()
    count = next((k + 1 for k, site in enumerate(tracing.sites) if site in tracing.constructions), len(tracing.sites))
    name = tracing.constructions.get(tracing.sites[count - 1], "Parameter") if count else "Parameter"
    raise Interrupt(Region(Why.EXACT, name, active().line(), tuple(tracing.sites[:count])))


def _input(tensor: Any) -> Lifted | None:
    scope: Any = active().scope
    while scope is not None:
        tensor, scope = scope.outer_of(tensor), scope.parent
    return session().inputs.of(tensor)


def _is_leaf(item: Lifted) -> bool:
    if item.real is None or not item.required_grad:
        return True
    with private.without_torch_function():
        place = item.place.inner(".is_leaf", f"{item.place.expression}.is_leaf")
        return session().world.read(item.real.is_leaf, place)


def _property(tensor: Tensor, name: str) -> Any:
    tracing, item = session(), _input(tensor)
    is_real = item is not None and item.real is not None
    if name in _OF_THE_REAL_TENSOR and not private.transforms_active():
        if item is None or not is_real or item.entry.storage.writes or name.endswith("hooks"):
            return getattr(tensor, name) if name == "_base" and item is None else tracing.eagerly(f"Tensor.{name}")
        return observed(getattr, (item.entry.tensor, name), {}, f"{item.place.path}.{name}")
    if name in ("is_leaf", "grad_fn", "grad") and item is not None:
        if not _is_leaf(item) and name == "grad":
            tracing.eagerly("Tensor.grad")
        if name == "grad":
            tracing.inputs.expose_gradient(item)
    value = run(getattr, (tensor, name), {})
    if name == "grad_fn" and value is not None and not private.transforms_active():
        tracing.eagerly("Tensor.grad_fn")
    return value


def _set_property(tensor: Tensor, name: str, *value: Any) -> Any:
    if name == "grad":
        _property(tensor, name)
    return run(objects.set_tensor_property, (tensor, name, *value), {})


def _on_the_tape(name: str, function: Any) -> Callable[..., Any]:
    """A hook belongs to the real tensor, and runs in the real backward pass."""

    def apply(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if requires_grad(tensor) and not private.transforms_active():
            session().eagerly(name)
        return run(function, (tensor, *args), kwargs)

    return apply


def _differentiating(function: Any) -> Callable[..., Any]:
    """The trace's tape ends at its inputs. If the real one goes on, or has hooks there, the real one is used."""

    def apply(*args: Any, **kwargs: Any) -> Any:
        tracing, plain = session(), Handover(keeps_symbols=True, wraps=True).plain
        named = inspect.signature(function).bind(*args, **kwargs).arguments
        roots, wanted = (list(leaves(plain(item))) for item in (next(iter(named.values())), named.get("inputs", ())))
        is_from_inside = function is torch.autograd.grad and all(
            (item := _input(tensor)) is None or not item.required_grad for tensor in wanted
        )
        reached = private.leaves_behind([item for item in roots if isinstance(item, Tensor)])
        for item in [] if is_from_inside or private.transforms_active() else list(tracing.inputs.lifted):
            if id(item.entry.leaf) in reached and item.real is not None:
                is_the_one = function is torch.autograd.grad and [_input(tensor) for tensor in wanted] == [item]
                if not (is_the_one or _is_leaf(item)) or observed(private.has_hooks, (item.entry.tensor,), {}):
                    tracing.eagerly(function.__name__)
                if function is not torch.autograd.grad:
                    tracing.inputs.expose_gradient(item)
        return run(function, args, kwargs)

    return apply


def apply_function(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`Function.apply`. A backward method that depends on when it runs makes the call an eager region."""
    tracing = session()
    region = Region(Why.EXACT, f"{kind.__name__}.apply", active().line(), tuple(tracing.sites))
    methods = {name: objects.in_class(kind, name) for name in _FUNCTION_METHODS}
    own = {
        name: call(getattr, kind, name)
        for name, item in methods.items()
        if item is not vars(private.FUNCTION_BASE).get(name, DELETED)
    }
    own = {name: item for name, item in own.items() if item is not getattr(torch.autograd.Function, name, None)}
    members = {name: staticmethod(_followed(item, region)) for name, item in own.items()}
    twin: Any = type(kind)(
        kind.__name__, (torch.autograd.Function,), members | {"generate_vmap_rule": kind.generate_vmap_rule}
    )
    return twin.apply(*(active().adopt(item) if isinstance(item, Tensor) else item for item in args), **kwargs)


def _followed(method: Any, region: Region) -> Callable[..., Any]:
    def refuse() -> None:
        raise Interrupt(region)

    @functools.wraps(method, updated=())
    def called(*args: Any, **kwargs: Any) -> Any:
        if (tracing := session()) is None:  # a later derivative, of a method that is known to be pure
            return method(*args, **kwargs)
        if not tracing.recorder.root.closed:
            return call(method, *args, **kwargs)
        world, storages = tracing.world, {alias.storage for alias in tracing.recorder.aliases.values()}
        held = paths.snapshot(Frame(layout_of(refuse.__code__), {}, {"ctx": args[0]}))
        before, world.on_access = world.on_access, refuse
        effects = tracing.recorder.draws + sum(storage.writes for storage in storages)
        try:
            result = call(method, *args, **kwargs)
        except (CompileError, Escape, Interrupt, private.GuardOnDataDependentSymNode):
            raise Interrupt(region) from None
        finally:
            world.on_access = before
        has_effects = effects != tracing.recorder.draws + sum(storage.writes for storage in storages)
        return refuse() if has_effects or held.undo()[0] or held.reaches(tracing.escaped) else result

    return called


def _without_checkpoint(function: Any, *args: Any, **kwargs: Any) -> Tail:
    """The compiler chooses what to recompute."""
    return Tail(function, args, {key: value for key, value in kwargs.items() if key not in _CHECKPOINT_OPTIONS})


# ---- the rest


def _from_array(function: Any) -> Callable[..., Any]:
    """An outer array becomes an input, so its contents may change, and writes reach it."""

    def apply(*args: Any, **kwargs: Any) -> Any:
        position = int(function is Tensor.new_tensor)
        array = args[position] if len(args) > position else None
        if type(array) is not numpy.ndarray or (shadow := session().world.shadows.get(id(array))) is None:
            return UNSEEN
        if array.dtype.kind not in "biufc" or min(array.strides, default=0) < 0:
            return UNSEEN
        place = shadow.place.inner(
            " as numpy", f"{session().world.guards.constant(torch.from_numpy)}({shadow.place.expression})"
        )
        if (torch.from_numpy, id(array)) not in session().world.observations:
            with session().outside():
                real = torch.from_numpy(array)
            session().world.observations[torch.from_numpy, id(array)] = (session().world.read(real, place),)
        tensor = session().world.observations[torch.from_numpy, id(array)][0]
        if function is torch.from_numpy:
            return tensor
        return run(function, (*args[:position], tensor, *args[position + 1 :]), kwargs)

    return apply


def _joining(function: Any, join: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: join(*args, **kwargs) if args and type(args[0]) is Collected else UNSEEN


def _unbind(tensor: Tensor, dim: int = 0) -> Any:
    """As many rows as a symbol says stay one tensor, for a loop to run over."""
    is_many = type(tensor.size(dim)) in SYMBOLIC or tensor.size(dim) > 16
    return (
        Collected((), tensor.movedim(dim, 0), stands_for=tuple)
        if is_many and objects.type_of(tensor) is Tensor
        else UNSEEN
    )


def _in_inference_mode() -> bool:
    """A trace leaves the caller's inference mode."""
    tracing = session()
    tracing.world.guards.expect(
        f"torch.is_inference_mode_enabled() is {tracing.is_inference}", "inference mode changed"
    )
    return tracing.is_inference or torch.is_inference_mode_enabled()


def _is_inference(tensor: Tensor) -> Any:
    item = _input(tensor)
    return (
        observed(torch.is_inference, (item.entry.tensor,), {})
        if item and item.real is not None
        else _in_inference_mode()
    )


def _encoder_forward(*args: Any, **kwargs: Any) -> Any:
    is_inner = any(frame.layout.file == transformer.__file__ for frame in machine().frames[-1:])
    return UNSEEN if is_inner else Tail(transformer.encoder_forward, args, kwargs)


def scripted(callee: Any, args: Any, kwargs: dict[str, Any]) -> Tail:
    function, leading = torchscript.as_python(callee) or (None, ())
    world, shadow = session().world, session().world.shadows.get(id(callee))
    if shadow is not None:
        world.pin(shadow)
    owners = [
        world.pinned(owner, shadow.place.path.removesuffix(f".{callee.name}") if shadow else "a scripted module").object
        for owner in leading
    ]
    return Tail(function, (*owners, *args), kwargs)


def script_attribute(module: Any, name: Any) -> Any:
    world = session().world
    path = f"{world.shadows[id(module)].place.path.removesuffix('._c')}.{concrete(name)}"
    return observed(torchscript.attribute, (module, name), {}, path)


def unwrapped(function: FunctionType) -> Any:
    """What one of `torch.compile`'s decorators was applied to, or None. The user's `disable` asks for a region."""
    inner, is_disabled = private.undecorated(function)
    inner = session().callbacks.get(id(inner), (None, inner))[1]
    is_library = type(inner) is FunctionType and author_of(inner.__code__.co_filename) is not Author.USER
    if is_disabled and (not is_library or inner is torch.nn.Module.__call__):
        session().eagerly(getattr(inner, "__name__", type(inner).__name__), Why.ASKED)
    world = session().world
    if inner is not None:
        return world.read(
            inner, world.pinned(function, function.__name__).place.inner("", world.guards.constant(inner))
        )
    return None


_Tensor: Any = Tensor
_HOOKS = ("register_hook", "retain_grad", "register_post_accumulate_grad_hook")
_REAL: list[Any] = [
    *(torch.get_rng_state, torch.set_rng_state, torch.initial_seed, torch.cuda.get_rng_state, torch.cuda.set_rng_state),
    *(Tensor._make_subclass, torch.autograd.graph.register_multi_grad_hook),
    *(torch.utils.hooks.BackwardHook.setup_input_hook, torch.utils.hooks.BackwardHook.setup_output_hook),
    *(getattr(torch.nn.parallel.DistributedDataParallel, name) for name in ("_pre_forward", "_post_forward")),
    *(torch.autograd.graph.saved_tensors_hooks.__enter__, torch.autograd.graph.saved_tensors_hooks.__exit__),
    *(torch.Generator.get_state, torch.Generator.set_state),
    *(Tensor.__deepcopy__, Tensor.__reduce_ex__),
    *(torch.overrides.TorchFunctionMode.__enter__, private.TorchDispatchMode.__enter__),
]

RULES: dict[Any, Callable[..., Any]] = {
    **{getattr(Tensor, name): _on_the_tape(name, getattr(Tensor, name)) for name in _HOOKS},
    **{function: exactly(function.__qualname__) for function in _REAL},
    **{
        function: _differentiating(function)
        for function in (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
    },
    **{
        function: _from_array(function)
        for function in (torch.from_numpy, torch.as_tensor, torch.tensor, Tensor.new_tensor)
    },
    **{
        function: _joining(function, joining(function))
        for function in (torch.stack, torch.cat, torch.concat, torch.concatenate)
    },
    **dict.fromkeys([checkpoint, torch.ops.higher_order.tag_activation_checkpoint], _without_checkpoint),
    **dict.fromkeys([torch.cond, torch.ops.higher_order.cond], instead(protocols.cond)),
    **dict.fromkeys([torch.unbind, Tensor.unbind], _unbind),
    **{
        objects.tensor_property: _property,
        objects.set_tensor_property: _set_property,
        Tensor.as_subclass: _as_subclass,
    },
    **{
        torchscript.attribute: script_attribute,
        torchscript.set_attribute: exactly("setting a scripted module's attribute"),
    },
    torch.nn.Parameter.__new__: _new_parameter,
    transformer.ORDINARY: _encoder_forward,
    private.OptimizedModule.__call__: instead(torch.nn.Module.__call__),
    **dict.fromkeys([Tensor.is_inference, torch.is_inference], _is_inference),
    torch.vstack: _joining(torch.vstack, stacking_rows),
    torch.manual_seed: generators.manual_seed,
    torch.is_inference_mode_enabled: _in_inference_mode,
    torch.overrides.has_torch_function_variadic: lambda *args: False,
    torch.autograd.profiler.record_function.__enter__: lambda self: self,
    torch.autograd.profiler.record_function.__exit__: lambda self, *error: None,
}
