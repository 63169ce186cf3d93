"""Launches the kernels of a program, and turns whatever goes wrong into an error that names the user's line."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from kcompile.backend import Allocator, Failure, Runner
from kcompile.backends.cuda import mailboxes, statuses
from kcompile.backends.cuda.driver import Driver, DriverError, Launcher
from kcompile.errors import LaunchError, Line, message
from kcompile.failures import Site

_EARLIER = "It was left by earlier work on the GPU, which may not be kcompile's."


class Entrance(NamedTuple):
    """One compiled form of a kernel. The functions take the arguments of a launch."""

    name: str
    ptx: Callable[[], str]
    threads: int
    blocks: Callable[[Sequence[object]], list[int]]  # it can use the greatest of these
    violations: Callable[[Sequence[object]], list[int]]  # it is right only if all these are 0
    alignments: list[tuple[int, int]]  # and if each of these arguments is aligned to so many bytes
    blocks_on_a_multiprocessor: int

    def suits(self, arguments: Sequence[Any]) -> bool:
        misaligned = any(arguments[position].data_ptr() % size for position, size in self.alignments)
        return not misaligned and not any(self.violations(arguments))


class Launchable(NamedTuple):
    name: str
    line: Line | None
    sites: list[Site]
    fast: Entrance
    general: Callable[[], Entrance]  # compiled when a launch first needs it


class Sort:
    """A `loops.group`, whose keys have been checked. It runs as torch's radix sort."""


class CudaRunner(Runner):
    runs_ahead = True

    def __init__(self, driver: Driver, device: torch.device, checks: str, kernels: Sequence[Launchable | Sort]) -> None:
        self.queue = queue = _Queue(driver, device, checks)
        self.launchers = [queue.sort if isinstance(kernel, Sort) else _Kernel(queue, kernel) for kernel in kernels]
        if checks == "deferred" and self.launchers:
            self.launchers[0] = functools.partial(queue.after_earlier_calls, self.launchers[0])

    def allocator(self, size: int | None) -> Allocator:
        fresh, device = self.queue.driver.fresh, self.queue.device
        return lambda shape, strides, dtype: fresh(torch.empty_strided(shape, strides, dtype=dtype, device=device))

    def wait(self) -> Failure:
        return self.queue.wait("a kernel of this call", None) if self.queue.checks == "call" else None

    def before_library_call(self) -> Failure:
        return self.queue.left_behind()

    def after_library_call(self) -> Failure:
        return self.queue.unreported()


class _Queue:
    """The work of one program on one device."""

    def __init__(self, driver: Driver, device: torch.device, checks: str) -> None:
        self.driver, self.device, self.checks = driver, device, checks
        self.multiprocessors = driver.multiprocessors(device)

    def mailbox(self) -> mailboxes.Mailbox:
        return mailboxes.find(self.driver, self.device, self.checks == "deferred")

    def wait(self, what: str, line: Line | None) -> Failure:
        if self.driver.capturing():
            remedy = 'Compile it with checks="deferred", and call kcompile.check() after a replay.'
            return LaunchError(
                message(f'checks="{self.checks}" cannot wait while a CUDA graph is captured', line, [remedy])
            )
        try:
            self.driver.wait(self.device)
            return self.mailbox().take()
        except DriverError as error:
            return statuses.launch_error(f"{what}, or earlier work, failed on the GPU", error.status, line)

    def after_earlier_calls(self, launcher: Callable[..., Failure], *arguments: object) -> Failure:
        """With deferred checks, a call begins by raising what earlier ones are known to have found."""
        mailbox = mailboxes.deferred.get((self.driver, self.device))
        failure = mailbox.take() if mailbox and mailbox.words[0] and not self.driver.capturing() else None
        return failure or launcher(*arguments)

    def left_behind(self) -> Failure:
        status = self.driver.take_error()
        return statuses.launch_error("CUDA has an error pending", status, None, _EARLIER) if status else None

    def unreported(self) -> Failure:
        """A plain RuntimeError, to which the check in the host program adds the op and its line."""
        status = self.driver.take_error()
        if not status and self.checks == "sync" and not self.driver.capturing():
            try:
                self.driver.wait(self.device)
            except DriverError as error:
                status = error.status
        return (
            RuntimeError(str(statuses.launch_error("a launch inside it did not succeed", status, None)))
            if status
            else None
        )

    def sort(self, offsets: torch.Tensor, order: torch.Tensor, keys: torch.Tensor, *symbols: int) -> Failure:
        if failure := self.left_behind():
            return failure
        try:
            ordered, positions = keys.sort(stable=True)
            order.copy_(positions)
            offsets.copy_(torch.searchsorted(ordered, torch.arange(len(offsets), device=self.device)))
        except RuntimeError as error:
            return error
        return self.unreported()


class _Kernel:
    def __init__(self, queue: _Queue, kernel: Launchable) -> None:
        self.queue, self.kernel = queue, kernel
        self.general = functools.cache(kernel.general)
        self.first_site = mailboxes.number(kernel.sites)
        self.loaded: dict[bool, Launcher] = {}

    def __call__(self, *arguments: Any) -> Failure:
        queue, kernel = self.queue, self.kernel
        is_fast = kernel.fast.suits(arguments)
        entrance = kernel.fast if is_fast else self.general()
        blocks = min(max([1, *entrance.blocks(arguments)]), queue.multiprocessors * entrance.blocks_on_a_multiprocessor)
        packed = [int(value) if isinstance(value, bool) else value for value in arguments]
        step = "load"
        try:
            if is_fast not in self.loaded:
                self.loaded[is_fast] = queue.driver.load(entrance.ptx(), entrance.name, queue.device)
            step = "launch"
            if kernel.sites:
                mailbox = queue.mailbox()
                packed += [mailbox.claim, mailbox.record, self.first_site]
            self.loaded[is_fast](blocks, entrance.threads, packed)
        except DriverError as error:
            details = [_EARLIER] if error.status in statuses.STICKY else []
            if step == "launch":
                details.insert(0, f"The grid has {blocks} blocks of {entrance.threads} threads.")
            if queue.checks == "call":
                queue.wait("an earlier kernel", None)  # so that what this call found is not raised by the next
            return statuses.launch_error(f"cannot {step} kernel {kernel.name}", error.status, kernel.line, *details)
        return queue.wait(f"kernel {kernel.name}", kernel.line) if queue.checks == "sync" else None
