"""The programs and eager regions of a call, for `emit` and `explain`.

What follows a region depends on its result, so the call is run as far as its last region. What the segments change
meanwhile is put back. Where there is no data to run on, both outcomes of each test are listed.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from kcompile import limits
from kcompile.errors import CompileError, message
from kcompile.options import Options
from kcompile.python import modes
from kcompile.python.capture import Captured, Request, capture, name_of
from kcompile.python.entries import entry_of, random_devices, undoer
from kcompile.python.frames import resume
from kcompile.python.history import History
from kcompile.python.session import Region, Why
from kcompile.python.state import Holder, field_of
from kcompile.python.world import Shadow, is_field
from kcompile.specs import Spec
from kcompile.trace.devices import Target
from kcompile.trees import leaves

__all__ = ["Region", "steps_of"]


def steps_of(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], options: Options) -> list[Any]:
    """Each forward program is followed by its backward program, if it has one."""
    stands_in = all(
        item.device is None if isinstance(item, Spec) else getattr(item, "is_cpu", True)
        for item in leaves((args, kwargs))
    )
    history, target = History(options.dynamic), Target(options, stands_in)
    request = Request(name_of(function), function, args, kwargs, history, target, is_rehearsal=True)
    with contextlib.ExitStack() as undo:
        undo.callback(modes.restore, modes.current())
        return list(_steps(request, undo))


def _steps(request: Request, undo: contextlib.ExitStack) -> Iterator[Any]:
    while True:
        captured = capture(request)
        if captured.error is not None and not request.path:
            raise captured.error
        if (stage := captured.stage) is not None:
            yield stage.forward
            if stage.is_differentiable and captured.has_backward:
                yield from stage.backward()
        if (site := captured.site) is None:
            return
        if site.region.why not in (Why.VALUE, Why.TEST):
            yield site.region
        if not site.key[:-1]:  # nothing follows it
            return
        if not _has_data(captured):
            if site.region.why is not Why.TEST or len(request.path) == limits.FORKS:
                what = (
                    f"what follows {site.region.name} depends on its result, so this needs real tensors on the target"
                )
                raise site.region.refusal or CompileError(message(what, site.region.line))
            for outcome in (True, False):
                yield from _steps(replace(request, path=(*request.path, outcome)), undo)
            return
        undo.callback(undoer([item.real for item in captured.results.written], random_devices(captured)))  # type: ignore[misc]
        for shadow in captured.inputs.world.written:
            for action in _undoing(shadow) if isinstance(shadow, Shadow) else ():
                undo.callback(action)
        pending = entry_of(captured, None, lambda: None)(request.args, request.kwargs, None)
        key, args = pending.advance(lambda region: None) if pending else (None, ())
        if key is None:
            return
        varying = dict(zip(map(id, pending.values), pending.site.varying, strict=True))
        request = replace(request, function=resume, args=args, kwargs={}, history=History(), varying=varying)


def _has_data(captured: Captured) -> bool:
    lifted, stage = captured.inputs.lifted, captured.stage
    return all(
        item.real is not None
        and item.real.device == (stage.placement.real if stage else lambda device: device)(item.entry.value.meta.device)
        for item in lifted
    )


def _undoing(shadow: Shadow) -> Iterator[Callable[[], Any]]:
    owner = shadow.object
    for key in shadow.stores:
        if is_field(key):
            yield functools.partial(Holder(owner, [key]).set, key, field_of(owner, key))
        elif shadow.is_class:
            yield (
                functools.partial(setattr, owner, key, vars(owner)[key])
                if key in vars(owner)
                else functools.partial(delattr, owner, key)
            )
    if shadow.kind is not None and not shadow.is_class:
        yield functools.partial(Holder(owner).restore, Holder(owner).read())
