"""The contract between the compiler and a backend, and the registry that finds backends by name.

docs/backends.md describes what is public here.

The compiler verifies devices, proves bounds, fuses, plans memory and inserts launch checks. A backend schedules the
kernels on its device, turns them into code, and launches them.
"""

from __future__ import annotations

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import torch

from kcompile.errors import BackendUnavailable

if TYPE_CHECKING:
    from xdsl.passes import ModulePass

    from kcompile.host.kernels import Kernel

Failure: TypeAlias = "BaseException | None"
Allocator: TypeAlias = "Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]"


@dataclass(frozen=True)
class Costs:
    """What the passes before a backend's own need to know of its machine. The defaults describe a core of a CPU.

    The unit is one simple operation on one vector lane, of which such a core does about 32 a cycle.
    """

    cached_byte: float = 2  # A core streams about 16 bytes a cycle from its caches,
    streamed_byte: float = 5  # and 6 from memory.
    cache_bytes: int = 8 << 20  # A tensor up to this size is still cached when the next kernel reads it.
    gather: float = 32  # An element at a computed place takes a cycle, since the rest of its vector stays behind.
    launch: float = 4000  # A kernel of its own: a handful of elements is computed again rather than stored.
    scalar: float = 6  # What a vector's worth of arithmetic costs where it must run one element at a time.
    widest_row: int = 64  # So many elements of a row share one walk over a ragged loop.
    head_shapes: frozenset[tuple[int, int]] = frozenset()  # Heads and widths for which all heads run in one vector.
    few_iterations: int = 256  # A shorter loop leaves threads idle, and a smaller stage costs less than its launch.
    few_rows: int = 16  # Fewer cannot keep the threads busy, so their reductions are split
    much_work: float = 1 << 20  # if they cost this much.
    short_fold: int = 32  # A fold this short is unrolled, or one vector.
    short_column: int = 256  # A fold down a column touches a line a step; so many stay in the first-level cache.
    short_total: int = 4096  # A fold that no loop surrounds runs whole on every thread.
    tiles_rows: bool = False  # Whether a matrix product may later share a kernel with the nests beside it.


class Runner(ABC):
    """Loaded kernels. Failures are returned, not raised: the checks that a pass put in the program raise them."""

    launchers: list[Callable[..., Failure]]
    """For each kernel: takes its tensors, then its numbers, then its symbols, and launches it."""

    loops: Sequence[Callable[..., Sequence[Any]]] = ()
    """For each of `Code.loops`: takes its condition, its starts and what it reads, and gives how far it has come."""

    runs_ahead: ClassVar[bool] = False
    """Whether kernels may finish after their launcher returns. If not, the four hooks below are never called."""

    @abstractmethod
    def allocator(self, size: int | None) -> Allocator:
        """What makes a tensor from sizes, strides and a dtype. `size` is its bytes, if they are constant."""

    def wait(self) -> Failure:
        """What the kernels launched so far found wrong."""
        return None

    def abandon(self) -> Failure:
        """The same, when an exception ends the call. It came first, and must not be left for the next call."""
        return None

    def before_library_call(self) -> Failure:
        """An error that earlier work left behind."""
        return None

    def after_library_call(self) -> Failure:
        """An error that the library left unreported."""
        return None


class Code(ABC):
    """The kernels of one program on one device. Making it, and its text, needs no such device."""

    @abstractmethod
    def text(self, stage: str) -> str:
        """The code at one of the backend's `stages`."""

    @abstractmethod
    def load(self, device: torch.device) -> Runner: ...

    def image(self) -> object:
        """Plain values, such as `marshal` can write, from which `Backend.restore` makes the same runner.

        A source line in it is a pair of a file and a number.
        """
        raise NotImplementedError

    @property
    def loops(self) -> Mapping[Any, Sequence[Any]]:
        """The `host.while` ops that the runner can run by itself, with the values and symbols that each reads."""
        return {}

    def scratch_bytes(self, kernel: Kernel) -> int:
        """What a launcher allocates for itself, at the hinted sizes."""
        return 0


@dataclass
class Backend(ABC):
    name: str
    arch: str | None = None
    checks: str = "call"

    device_type: ClassVar[str]
    """The type of the device that kernels run on, as the IR names it."""
    tensor_device_type: ClassVar[str]
    """Where the tensors of a call really are. A simulator's are on the CPU."""
    stages: ClassVar[tuple[str, ...]] = ()
    """The forms of its code that `emit` can show."""

    def check_available(self) -> None:
        """Raises BackendUnavailable if this machine cannot run the backend's code."""
        return None

    def costs(self) -> Costs:
        return Costs()

    def before_fusion(self) -> Sequence[ModulePass]:
        """Like the next two, passes that leave alone the kernels on other devices."""
        return ()

    def before_buffers(self) -> Sequence[ModulePass]:
        return ()

    def schedule(self) -> Sequence[ModulePass]:
        """Passes over kernels that stand in their launches."""
        return ()

    @abstractmethod
    def generate(self, kernels: Sequence[Kernel]) -> Code: ...

    def fingerprint(self) -> str | None:
        """All that its code depends on besides the IR. With one, programs are kept on disk as their `Code.image`."""
        return None

    def restore(self, image: Any, device: torch.device) -> Runner:
        raise NotImplementedError

    @classmethod
    def passes(cls) -> Sequence[type[ModulePass]]:
        """The backend's passes, for `kcompile-opt`."""
        return ()

    @classmethod
    def check_pending(cls) -> None:
        """Raises an error that a call with deferred checks left behind."""
        return None

    def profile(self, call: Callable[[], object]) -> str | None:
        """Runs `call` and reports what the device counted, if it counts anything."""
        return None


_BUILT_IN = {
    "cpu": "kcompile.backends.cpu:CpuBackend",
    "cuda": "kcompile.backends.cuda:CudaBackend",
    "cuda-sim": "kcompile.backends.cuda:SimulatedCudaBackend",
}
_registered: dict[str, type[Backend]] = {}


def register_backend(name: str, backend: type[Backend]) -> None:
    """Makes `target=name` compile with `backend`. A package can use the `kcompile.backends` entry point instead."""
    if not (isinstance(backend, type) and issubclass(backend, Backend)):
        raise TypeError(f"the backend for target {name!r} must be a subclass of kcompile.backend.Backend: {backend!r}")
    if name in _BUILT_IN:
        raise ValueError(f"target {name!r} is built in and cannot be replaced")
    _registered[name] = backend


def _plug_ins() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {entry.name: entry.value for entry in entry_points(group="kcompile.backends")}


def names() -> list[str]:
    return list({**_BUILT_IN, **_plug_ins(), **_registered})


def backend_class(name: str) -> type[Backend]:
    if name not in _registered:
        path = _BUILT_IN.get(name) or _plug_ins().get(name)
        if path is None:
            raise BackendUnavailable(f"there is no target {name!r}; the targets are {', '.join(names())}")
        module, _, attribute = path.partition(":")
        try:
            _registered[name] = getattr(importlib.import_module(module), attribute)
        except (ImportError, AttributeError) as error:
            raise BackendUnavailable(f"target {name!r} could not be loaded from {path}: {error}") from error
    return _registered[name]


def find(name: str, arch: str | None = None, checks: str = "call") -> Backend:
    return backend_class(name)(name, arch, checks)


def check_pending() -> None:
    for backend in list(_registered.values()):
        backend.check_pending()


def __getattr__(name: str) -> Any:
    """`Kernel` needs xDSL, which `import kcompile` should not wait for."""
    if name != "Kernel":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("kcompile.host.kernels").Kernel
