"""torch's generators in a program. The IR holds no objects, so a random op is given a generator's number."""

from __future__ import annotations

import re
import weakref
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from kcompile.trace import private, schemas
from kcompile.trace.private import OpOverload
from kcompile.trace.recorder import active

_LIBRARY = torch.library.Library("kcompile_random", "DEF")
_RANDOM = [torch.Tag.nondeterministic_seeded]


@dataclass(eq=False)
class Draw:
    """A generator as one op sees it. The function has just made or seeded it, if there is a `state`."""

    generator: torch.Generator
    state: torch.Tensor | None


_draws: weakref.WeakValueDictionary[int, Draw] = weakref.WeakValueDictionary()


def draw_from(generator: torch.Generator) -> Draw:
    """Tracing draws nothing, so a state that differs from the last one seen is the function's doing."""
    recorder, key = active(), private.generator_identity(generator)
    is_outer = key in recorder.outer_generators or key == private.generator_identity(torch.default_generator)
    with private.on_real_tensors():
        state, seen = generator.get_state(), recorder.generator_states.get(key)
        is_seeded = not is_outer and (seen is None or not torch.equal(state, seen))
    if is_seeded and recorder.scope.parent:
        raise recorder.refusal("a generator made by the function is first used in a branch or loop", "Pass it in.")
    recorder.generator_states[key] = state
    draw = Draw(generator, state if is_seeded else None)
    _draws[id(draw)] = draw
    recorder.kept.append(draw)
    return draw


@cache
def by_number(op: OpOverload) -> OpOverload:
    """A new op that takes the `id` of a `Draw` where `op` takes a generator."""
    name = re.sub(r"\W+", "_", op.name())

    def run(*args: Any, **kwargs: Any) -> Any:
        arguments = schemas.named(op, args, kwargs)
        draw = _draws[arguments["generator"]]
        if draw.state is not None:
            draw.generator.set_state(draw.state)
        return op(**arguments | {"generator": draw.generator})

    signature = str(op._schema).partition("(")[2].replace("Generator?", "int?")
    _LIBRARY.define(f"{name}({signature}", tags=_RANDOM)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    return getattr(torch.ops.kcompile_random, name).default


def _seed(seed: int) -> None:
    torch.manual_seed(seed)


_LIBRARY.define("manual_seed(SymInt seed) -> ()", tags=_RANDOM)
_LIBRARY.impl("manual_seed", _seed, "CompositeExplicitAutograd")


def manual_seed(seed: Any) -> torch.Generator:
    recorder = active()
    recorder.scope.effects.append(recorder.emit(torch.ops.kcompile_random.manual_seed.default, (seed,), {}, []))
    return torch.default_generator
