"""Which of the user's `nn.Module`s is running, for a profile to name it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from types import CellType
from typing import Any

from torch.nn import Module

from kcompile.python.frames import Frame
from kcompile.python.state import field_of
from kcompile.python.world import World

_CONTENTS = vars(CellType)["cell_contents"]
_SELF = re.compile(r"^self\b\.?")


class ModulePaths:
    def __init__(self, frames: Sequence[Frame], world: World, known: dict[int, str]) -> None:
        """`known` has the paths, by id, that the segment before an eager region has found."""
        self._frames, self._world, self.paths = frames, world, dict(known)

    def current(self) -> str:
        """The innermost module, as `named_modules` of the outermost calls it: `layers.0.norm`."""
        path = ""
        for frame in self._frames:
            owner = frame.locals.get("self")
            owner = field_of(owner, _CONTENTS) if type(owner) is CellType else owner
            if issubclass(type(owner), Module) and (shadow := self._world.shadows.get(id(owner))):
                if id(owner) not in self.paths:
                    self._name(owner, _SELF.sub("", shadow.place.path))
                path = self.paths[id(owner)]
        return path

    def _name(self, module: Any, path: str) -> None:
        """It calls no method of the user's, as `named_modules` might. A scripted module's children are named later."""
        self.paths[id(module)] = path
        children = object.__getattribute__(module, "__dict__").get("_modules")
        for name, child in dict.items(children) if isinstance(children, dict) else ():
            if issubclass(type(child), Module) and id(child) not in self.paths:
                self._name(child, f"{path}.{name}".removeprefix("."))
