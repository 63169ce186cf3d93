"""A run as a chart: our speed over the best peer's, on whole models and then on single kernels."""

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from benchmark import results

_PHASES = {
    "step": ("a model's step", "#3a8f5a", 0),
    "forward": ("forward", "#1f5fa8", -0.2),
    "backward": ("forward and backward", "#e0913a", 0.2),
}
_TITLES = {"models": "Whole models", "irregular": "Gather and scatter kernels", "dense": "Dense kernels"}


def draw(run, path):
    families = {title: rows for family, title in _TITLES.items() if (rows := results.workloads(run, family))}
    families = families or {"Workloads": run["rows"]}
    phases = {
        phase: style
        for phase, style in _PHASES.items()
        if any(phase in row for rows in families.values() for row in rows)
    }
    figure = Figure(figsize=(4.4 * len(families), 1.6 + 0.34 * max(map(len, families.values()))), layout="constrained")
    panels = figure.subplots(1, len(families), sharex=True, squeeze=False)[0]
    for axes, (family, rows) in zip(panels, families.items(), strict=True):
        rows = sorted(rows, key=lambda row: -(results.speedup(row, "forward") or results.speedup(row, "step") or 0))
        for phase, (_, colour, shift) in phases.items():
            found = {n + shift: value for n, row in enumerate(rows) if (value := results.speedup(row, phase))}
            # Bars start at 1, so a loss points left.
            bars = axes.barh(list(found), [value - 1 for value in found.values()], 0.4, 1, color=colour)
            axes.bar_label(bars, [f"{value:.1f}" for value in found.values()], padding=2, fontsize=7)
        axes.set_xscale("log")
        axes.use_sticky_edges = False
        axes.xaxis.set_major_locator(LogLocator(base=2))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}×"))
        axes.set_yticks(range(len(rows)), [row["name"] for row in rows], fontsize=9)
        axes.set(title=family, xlabel="speed over the best peer", ylim=(len(rows) - 0.4, -0.6))
        axes.axvline(1, color="black", linewidth=0.8)
        axes.margins(x=0.08)
        axes.spines[["top", "right"]].set_visible(False)
    key = [Patch(color=colour, label=label) for label, colour, _ in phases.values()]
    figure.legend(handles=key, loc="outside lower center", ncols=3, frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
