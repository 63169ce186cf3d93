"""One self-contained page: where the time goes, the lines of each kernel, and each stage of IR."""

from __future__ import annotations

import collections
import linecache
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from kcompile.errors import Line
from kcompile.profiling.results import KINDS, Profile, Row
from kcompile.runtime.probes import brief
from kcompile.timing import duration

# Of other files than the user's own, such as a library's, only this many lines around those in a kernel are shown.
_CONTEXT = 2
_MODULES = 8  # How many of the slowest get a bar.
_LOCATION = re.compile(r' loc\((?:unknown|(?:".*"\()?"(?:.*/)?(.*)":(\d+):\d+\)?)\)$', re.MULTILINE)


def _brief(location: re.Match[str]) -> str:
    return f"  // {location[1]}:{location[2]}" if location[1] else ""


def _listing(file: str, used: Mapping[Line, list[int]], is_whole: bool) -> dict[str, Any]:
    near = {line.number + step for line in used if line.file == file for step in range(-_CONTEXT, _CONTEXT + 1)}
    rows = [
        {"number": number, "text": text.rstrip(), "steps": used.get(Line(file, number), [])}
        for number, text in enumerate(linecache.getlines(file), 1)
        if is_whole or number in near
    ]
    return {"name": Path(file).name, "rows": rows}


def _untimed(explanation: Any) -> list[Row]:
    kinds = {"kernel": explanation.kernels, "library": explanation.library_calls, "eager": explanation.eager_calls}
    return [Row(kind, item.name, 0.0, lines=item.lines) for kind, items in kinds.items() for item in items]


def _by_module(rows: Sequence[Row]) -> list[tuple[str, dict[str, float]]]:
    """The seconds of each kind of step in the slowest modules. Modules that share a kernel get equal parts of it."""
    found: dict[str, dict[str, float]] = collections.defaultdict(lambda: dict.fromkeys(KINDS, 0.0))
    for row in rows:
        for module in row.modules:
            found[module][row.kind] += row.seconds / len(row.modules)
    return sorted(found.items(), key=lambda pair: -sum(pair[1].values()))[:_MODULES]


def page(
    name: str, target: str, file: Path, explanation: Any, stages: Mapping[str, str], profile: Profile | None
) -> str:
    steps = profile.rows if profile else _untimed(explanation)
    used: dict[Line, list[int]] = {}
    for position, step in enumerate(steps):
        for line in step.lines:
            used.setdefault(line, []).append(position)
    files = (line.file for line in used)
    listings = [_listing(other, used, other == str(file)) for other in dict.fromkeys([str(file), *files])]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"duration": duration, "brief": brief, "percent": "{:.0%}".format}
    return environment.get_template("report.html").render(
        name=name,
        target=target,
        explanation=explanation,
        profile=profile,
        kinds=KINDS,
        modules=_by_module(steps),
        steps=steps,
        reasons={kernel.name: kernel.reason for kernel in explanation.kernels},
        listings=[listing for listing in listings if listing["rows"]],
        stages={stage: _LOCATION.sub(_brief, text) for stage, text in stages.items()},
    )
