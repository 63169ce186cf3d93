"""A run as Markdown tables, which also read well in a terminal."""

from statistics import geometric_mean

from benchmark import by_hand, results
from benchmark.contest import OURS
from benchmark.results import figure, ratio, speedup
from kcompile.cli.timing import duration

_MISSING = "-"
_COMPILER = "torch.compile"
_TITLES = {
    "forward": "forward",
    "backward": "forward and backward",
    "step": "a step on changing sizes",
    "against_c": "by hand",
}


def _shown(formatter):
    return lambda value: _MISSING if value is None else formatter(value)


times = _shown("{:.2f}×".format)
_time = _shown(duration)
_percent = _shown("{:.0%}".format)
_megabytes = _shown(lambda size: f"{size / 1e6:.1f} MB")


def table(header, rows, text_columns=1):
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * width if n < text_columns else "-" * (width - 1) + ":" for n, width in enumerate(widths)]

    def line(cells):
        padded = (cell.ljust(widths[n]) if n < text_columns else cell.rjust(widths[n]) for n, cell in enumerate(cells))
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(line, [header, rule, *rows]))


def _phase_table(run, rows, phase):
    timed = {name: None for row in rows for name in row[phase]["seconds"] if not name.startswith(OURS)}
    columns = {name: lambda row, name=name: _time(figure(row, phase, "seconds", name)) for name in (*timed, OURS)}
    if phase != "against_c":
        columns["over best peer"] = lambda row: times(speedup(row, phase))
    if phase == "against_c":
        columns["time over the C's"] = lambda row: times(1 / speedup(row, phase))
    elif phase == "forward":
        columns["of bandwidth"] = lambda row: _percent(results.bandwidth_share(row, run))
        columns["compiled in"] = lambda row: _time(figure(row, phase, "compile_seconds", OURS))
    elif phase == "step":
        columns["products alone"] = lambda row: _time(row[phase].get("products_seconds"))
        columns["compilations"] = lambda row: str(row[phase].get("compilations", _MISSING))
        columns["peak over eager's"] = lambda row: times(
            ratio(*(figure(row, phase, "peak_bytes", who) for who in (OURS, "eager")))
        )
        columns["warm in"] = lambda row: _time(figure(row, phase, "warm_seconds", OURS))
    else:
        columns["eager's peak"] = lambda row: _megabytes(figure(row, phase, "peak_bytes", "eager"))
        columns["our peak"] = lambda row: _megabytes(figure(row, phase, "peak_bytes", OURS))
    return table(["workload", *columns], [[row["name"], *(cell(row) for cell in columns.values())] for row in rows])


def _mean(run, family, phase):
    mean, found, expected = results.mean_speedup(run, family, phase)
    return times(mean) + (f" ({found} of {expected} workloads)" if found < expected else "")


def _worst(run):
    worst = results.worst_speedup(run)
    return f"{times(worst[0])} ({worst[1]}, {worst[2]})" if worst else _MISSING


def _dynamic(run):
    slowdowns = results.dynamic_slowdowns(run)
    if not slowdowns:
        return _MISSING
    worst = max(slowdowns, key=slowdowns.get)
    return f"{times(geometric_mean(slowdowns.values()))} in the mean, {times(slowdowns[worst])} at worst ({worst})"


def _against(figures, peer):
    ours, theirs = figures.get(OURS), figures.get(peer)
    return f"{_time(ours)}, {times(ratio(ours, theirs))} of {_time(theirs)}" if theirs else _time(ours)


def _measures(run):
    """Rows of measure and result."""
    for family in results.MAIN_FAMILIES:
        yield f"Over the best peer, {family}, forward", _mean(run, family, "forward")
        yield f"Over the best peer, {family}, with backward", _mean(run, family, "backward")
    if found := [1 / speedup(row, "against_c") for row in run["rows"] if row["name"] in by_hand.KERNELS]:
        yield "Time over the C's, without the matrix and tensor products", times(geometric_mean(found))
    yield "The worst workload", _worst(run)
    yield "Time with dynamic sizes over fixed ones", _dynamic(run)
    medians = {name: results.median_compile_seconds(run, name) for name in (OURS, _COMPILER)}
    yield "Compile time, median", _against(medians, _COMPILER)
    ran, raced, warm = results.models(run)
    if raced:
        yield "Models that run, checked against eager", f"{len(ran)}/{raced}"
    if ran:
        worst = min(ran, key=ran.get)
        yield "Over the best peer, models", times(geometric_mean(ran.values()))
        yield "The worst model", f"{times(ran[worst])} ({worst})"
        yield "The longest warm-up of a model", _time(warm)
    if overheads := run.get("overheads"):
        short, long = overheads["chain_compile_seconds"]
        first = _against(overheads["first_compile_seconds"], _COMPILER)
        yield "Compile time, first in a process", first
        yield "One call on 16 elements", _against(overheads["call_seconds"], "eager")
        yield "Compile time from 100 to 1,000 ops", f"{times(long / short)} ({_time(short)} to {_time(long)})"
        yield "`import kcompile` after torch", _time(overheads["import_seconds"])
    for label, other in run.get("sweep", {}).items():
        means = ", ".join(f"{family} {_mean(other, family, 'forward')}" for family in results.MAIN_FAMILIES)
        yield f"Over the best peer, forward, {label}", means
        yield f"The worst workload, {label}", _worst(other)
        if other["scale"] > run["scale"]:
            for measure, title in (("seconds", "Time"), ("peak_bytes", "Peak memory")):
                ours, eager = (times(results.growth(run, other, measure, name)) for name in (OURS, "eager"))
                yield f"{title}, growth to {label}", f"{ours}, eager {eager}"


def markdown(run):
    sections = [f"{run['machine']}; scale {run['scale']:g}; copies at {run['bandwidth'] / 1e9:.0f} GB/s."]
    for family in dict.fromkeys(row["family"] for row in run["rows"]):
        for phase, title in _TITLES.items():
            if rows := [row for row in run["rows"] if row["family"] == family and phase in row]:
                sections += [f"### {family.capitalize()}, {title}", _phase_table(run, rows, phase)]
    if measures := [measure for measure in _measures(run) if measure[1] != _MISSING]:
        sections += ["### Summary", table(["measure", "result"], measures, text_columns=2)]
    runs = {"": run} | {f" ({label})": other for label, other in run.get("sweep", {}).items()}
    notes = [f"- {at}{label}, {who}: {note}" for label, one in runs.items() for at, who, note in results.notes(one)]
    return "\n\n".join([*sections, *(["### Notes", "\n".join(notes)] if notes else [])]) + "\n"
