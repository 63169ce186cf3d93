"""One self-contained page: the source beside each stage of IR, with the lines of each kernel."""

from __future__ import annotations

import linecache
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from kcompile.errors import Line

# Of other files than the user's own, such as a library's, only this many lines around those in a kernel are shown.
_CONTEXT = 2
_HUES = (212, 28, 140, 280, 350, 180, 50, 250)
_LOCATION = re.compile(r' loc\((?:unknown|"(?:.*/)?(.*)":(\d+):\d+)\)$', re.MULTILINE)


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


def page(name: str, target: str, file: Path, explanation: Any, stages: Mapping[str, str]) -> str:
    items = [
        *(("kernel", item) for item in explanation.kernels),
        *(("library call", item) for item in explanation.library_calls),
    ]
    used: dict[Line, list[int]] = {}
    for position, (_, item) in enumerate(items):
        for line in item.lines:
            used.setdefault(line, []).append(position)
    steps = [
        {
            "kind": kind,
            "name": item.name,
            "lines": ", ".join(str(line.number) if line.file == str(file) else str(line) for line in item.lines),
            "reason": getattr(item, "reason", None),
            "hue": _HUES[position % len(_HUES)],
        }
        for position, (kind, item) in enumerate(items)
    ]
    files = dict.fromkeys([str(file), *(line.file for line in used)])
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    return environment.get_template("report.html").render(
        name=name,
        target=target,
        explanation=explanation,
        steps=steps,
        listings=[_listing(other, used, other == str(file)) for other in files],
        stages={stage: _LOCATION.sub(_brief, text) for stage, text in stages.items()},
    )
