"""Fails a test on cuda-sim that would fail on a GPU only because it leaves a tensor on the CPU.

The simulator takes CPU tensors, so it cannot tell. Here `differential.on_target` marks the memory that it would have
moved, and a trace for the simulator must read no other.
"""

import contextlib
import weakref

import torch
from torch.utils._device import _device_constructors

import kcompile
from kcompile.compare import tensors
from kcompile.python.guards import Origin
from kcompile.python.inputs import Inputs
from kcompile.trace.intercept import _Interceptor

_moved = weakref.WeakSet()


def _memory(tensor):
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    if tensor.layout != torch.strided:
        tensor = tensor._values() if tensor.is_sparse else tensor.detach().values()
    return tensor.untyped_storage()


def mark(value):
    _moved.update(map(_memory, tensors(value)))
    return value


class Watch:
    """`slips` names what was read from the CPU, and `factories` counts the tensors that were made without a device."""

    current = None

    def __init__(self, monkeypatch):
        self.slips, self.factories, self.trusts_arguments = [], 0, False
        lift, intercept = Inputs._lift, _Interceptor.__torch_function__

        def lifted(inputs, real):
            is_simulated = inputs.target.options.target == "cuda-sim" and not inputs.target.cpu_stands_in
            if is_simulated and (shadow := inputs.world.shadow(real)) and self.is_suspect(shadow.place):
                with torch._C._DisableTorchDispatch():
                    if real.dim() and _memory(real) not in _moved:
                        self.slips.append(shadow.place.path)
            return lift(inputs, real)

        def intercepted(mode, function, types, args=(), kwargs=None):
            self.factories += function in _device_constructors() and "device" not in (kwargs or {})
            return intercept(mode, function, types, args, kwargs)

        monkeypatch.setattr(Inputs, "_lift", lifted)
        monkeypatch.setattr(_Interceptor, "__torch_function__", intercepted)
        monkeypatch.setattr(Watch, "current", self)

    def is_suspect(self, place):
        """What crosses an eager region was made by the function itself."""
        return not place.path.startswith("frames[") and (place.origin is Origin.STATE or not self.trusts_arguments)


@contextlib.contextmanager
def watching(function, args, kwargs):
    """For calls whose arguments come from moved ones. Also finds tensors that the function makes on the CPU."""
    if (watch := Watch.current) is None:
        yield
        return
    factories, watch.trusts_arguments = watch.factories, True
    try:
        yield
    finally:
        watch.trusts_arguments = False
    if watch.factories != factories:
        try:
            kcompile.emit(kcompile.compile(function, target="cuda", fallback=True), "tensor", *args, **kwargs)
        except kcompile.DeviceError as error:
            watch.slips.append(str(error))
        except kcompile.CompileError:
            pass  # it needs real tensors, as an eager region does
