"""Launches the kernels of a program, and turns whatever goes wrong into an error that names the user's line."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from kcompile.backend import Allocator, Failure, Runner
from kcompile.backends.cuda import launching, mailboxes, statuses
from kcompile.backends.cuda.driver import Argument, Driver, DriverError
from kcompile.backends.cuda.launching import Entrance
from kcompile.dialects import sizes
from kcompile.errors import LaunchError, Line, message
from kcompile.failures import Site

_EARLIER = "It was left by earlier work on the GPU, which may not be kcompile's."


class Launchable(NamedTuple):
    name: str
    line: Line | None
    sites: list[Site]
    fast: Entrance
    other: Callable[[bool, bool], Entrance]  # by `assumes` and `tf32`; compiled when a launch first needs it


class Sort:
    """A `loops.group`, whose keys have been checked. It runs as torch's radix sort."""


class CudaRunner(Runner):
    runs_ahead = True

    def __init__(self, driver: Driver, device: torch.device, checks: str, kernels: Sequence[Launchable | Sort]) -> None:
        self.queue = queue = _Queue(driver, device, checks)
        self.launchers = [
            queue.sort if isinstance(each, Sort) else _launcher(queue, each, each.fast) for each in kernels
        ]
        if checks == "deferred" and self.launchers:
            self.launchers[0] = functools.partial(queue.after_earlier_calls, self.launchers[0])

    def allocator(self, size: int | None) -> Allocator:
        return self.queue.driver.allocator(self.queue.device)

    def wait(self) -> Failure:
        return self.queue.wait("a kernel of this call", None) if self.queue.checks == "call" else None

    def abandon(self) -> Failure:
        queue = self.queue
        if queue.checks != "call":
            return None
        with contextlib.suppress(DriverError):  # the error that is on its way says more
            if not queue.driver.capturing(queue.device):
                queue.driver.wait(queue.device)
                return queue.mailbox().take()
        return None

    def before_library_call(self) -> Failure:
        return self.queue.left_behind()

    def after_library_call(self) -> Failure:
        return self.queue.unreported()


class _Queue:
    """The work of one program on one device."""

    def __init__(self, driver: Driver, device: torch.device, checks: str) -> None:
        self.driver, self.device, self.checks = driver, device, checks
        self.multiprocessors = driver.multiprocessors(device)
        self.mailbox = mailboxes.finder(driver, device, checks == "deferred")

    def wait(self, what: str, line: Line | None) -> Failure:
        if self.driver.capturing(self.device):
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
        failure = mailbox.take() if mailbox and mailbox.words[0] and not self.driver.capturing(self.device) else None
        return failure or launcher(*arguments)

    def left_behind(self) -> Failure:
        status = self.driver.take_error()
        return statuses.launch_error("CUDA has an error pending", status, None, _EARLIER) if status else None

    def unreported(self) -> Failure:
        """A plain RuntimeError, to which the check in the host program adds the op and its line."""
        status = self.driver.take_error()
        if not status and self.checks == "sync" and not self.driver.capturing(self.device):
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
            # A radix sort makes a pass for each byte of the keys.
            dtype = torch.int16 if len(offsets) <= 1 << 15 else torch.int32 if len(offsets) <= 1 << 31 else torch.int64
            ordered, positions = keys.to(dtype).sort(stable=True)
            order.copy_(positions)
            offsets.copy_(torch.searchsorted(ordered, torch.arange(len(offsets), dtype=dtype, device=self.device)))
        except RuntimeError as error:
            return error
        return self.unreported()


def _launcher(queue: _Queue, kernel: Launchable, entrance: Entrance) -> Callable[..., Failure]:
    driver = queue.driver
    namespace: dict[str, Any] = {**sizes.FUNCTIONS, "reciprocal": launching.reciprocal, "DriverError": DriverError}
    name, ptx, threads, layout = entrance.name, entrance.ptx, entrance.threads, entrance.layout

    def load_and_run(blocks: int, *arguments: Argument) -> None:
        namespace["run"] = driver.load(ptx(), name, queue.device, threads, layout)
        namespace["run"](blocks, *arguments)

    def failed(error: DriverError, blocks: int) -> Failure:
        step = "load" if namespace["run"] is load_and_run else "launch"
        details = [f"The grid has {blocks} blocks of {threads} threads."] if step == "launch" else []
        details += [_EARLIER] if error.status in statuses.STICKY else []
        return statuses.launch_error(f"cannot {step} kernel {kernel.name}", error.status, kernel.line, *details)

    namespace |= {
        "other": functools.cache(lambda *form: _launcher(queue, kernel, kernel.other(*form))),
        "allows_tf32": launching.allows_tf32,
        "mailbox": queue.mailbox,
        "first_site": mailboxes.number(kernel.sites),
        "run": load_and_run,
        "failed": failed,
        "finish": functools.partial(queue.wait, f"kernel {kernel.name}", kernel.line)
        if queue.checks == "sync"
        else None,
    }
    text = launching.source(entrance, queue.multiprocessors, driver.takes_addresses)
    exec(compile(text, f"<kcompile launcher of {kernel.name}>", "exec"), namespace)
    return namespace.pop("launch")
