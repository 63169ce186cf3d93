"""The figures that follow from a run's measurements. A figure that was not measured is None."""

from statistics import geometric_mean, median

from benchmark.contest import DYNAMIC, OURS

MAIN_FAMILIES = ("irregular", "dense")
PHASES = ("forward", "backward", "step", "against_c")  # A step is a whole model's, on changing sizes.


def ratio(numerator, denominator):
    return numerator / denominator if numerator and denominator else None


def figure(row, phase, measure, contender):
    return row.get(phase, {}).get(measure, {}).get(contender)


def speedup(row, phase, peer=None):
    """How many times as fast we are as a peer, by default the best."""
    times = row.get(phase, {}).get("seconds", {})
    peers = [time for name, time in times.items() if not name.startswith(OURS) and peer in (None, name)]
    return ratio(min(peers, default=None), times.get(OURS))


def bandwidth_share(row, run):
    """The time that reading each argument and writing each result once would take, over ours."""
    return ratio(ratio(row.get("bytes"), run["bandwidth"]), figure(row, "forward", "seconds", OURS))


def workloads(run, family=None):
    return [row for row in run["rows"] if row["family"] in ([family] if family else MAIN_FAMILIES)]


def mean_speedup(run, family, phase):
    """The geometric mean, the number of workloads in it, and the number that should be."""
    expected = [speedup(row, phase) for row in workloads(run, family) if phase in row]
    found = [value for value in expected if value]
    return (geometric_mean(found) if found else None), len(found), len(expected)


def worst_speedup(run):
    found = [(speedup(row, phase), row["name"], phase) for row in workloads(run) for phase in ("forward", "backward")]
    return min((item for item in found if item[0]), default=None)


def models(run):
    """The speedup of each model that ran, by name, the number that should have, and our longest warm-up."""
    rows = [row for row in run["rows"] if "step" in row]
    ran = {row["name"]: value for row in rows if (value := speedup(row, "step"))}
    return ran, len(rows), max(filter(None, (figure(row, "step", "warm_seconds", OURS) for row in rows)), default=None)


def dynamic_slowdowns(run):
    found = {
        row["name"]: ratio(*(figure(row, "forward", "seconds", name) for name in (DYNAMIC, OURS)))
        for row in workloads(run)
    }
    return {name: value for name, value in found.items() if value}


def median_compile_seconds(run, contender):
    found = [figure(row, "forward", "compile_seconds", contender) for row in workloads(run)]
    return median(value for value in found if value) if any(found) else None


def growth(small, large, measure, contender):
    """The geometric mean of how a forward figure grows from one run to another."""
    before = {row["name"]: figure(row, "forward", measure, contender) for row in workloads(small)}
    found = [ratio(figure(row, "forward", measure, contender), before.get(row["name"])) for row in workloads(large)]
    return geometric_mean(value for value in found if value) if any(found) else None


def notes(run):
    for row in run["rows"]:
        if "skipped" in row:
            yield row["name"], "skipped", row["skipped"]
        for phase in PHASES:
            for contender, note in row.get(phase, {}).get("notes", {}).items():
                yield f"{row['name']}, {phase}", contender, note
