"""Times kcompile beside eager and torch.compile, and checks every result before it is timed."""

import argparse
import importlib.util
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmark import by_hand, contest, memory, overheads, results, streams, tables
from benchmark.entries import ENTRIES, FAMILIES

_FAMILIES = [*FAMILIES, by_hand.FAMILY]

# Further runs of the forward passes, each in a process of its own: flags and environment.
_SWEEP = {
    "1 thread": (["--threads", "1"], {}),
    "scale 0.01": (["--scale", "0.01"], {}),
    "scale 10": (["--scale", "10"], {}),
    "glibc's default allocator": ([], {"GLIBC_TUNABLES": ""}),
}


def _positive(kind):
    def positive_number(text):
        if not kind(text) > 0:
            raise ValueError(text)
        return kind(text)

    return positive_number


def _parse():
    parser = argparse.ArgumentParser(prog="python -m benchmark", description=__doc__)
    add, switch = parser.add_argument, argparse.BooleanOptionalAction
    add("only", nargs="*", metavar="NAME", help=f"workloads, or families ({', '.join(_FAMILIES)}); default: all")
    add("--peers", nargs="+", choices=contest.PEERS, default=list(contest.PEERS), help="eager always runs")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--threads", type=_positive(int), default=torch.get_num_threads())
    add("--scale", type=_positive(float), default=1.0, help="multiplies the batch, node and edge counts")
    add("--seconds", type=_positive(float), default=0.2, help="for timing each contender on each workload")
    add("--patience", type=_positive(int), default=150, help="the seconds in which a whole model must be warm")
    add("--backward", action=switch, default=True, help="also time forward plus backward")
    add("--dynamic", action=switch, default=True, help="also time our code for dynamic sizes")
    add("--overheads", action=switch, help="import, first compilation, call, long functions; default: if no NAME")
    add("--sweep", action="store_true", help=f"repeat the forward passes with: {', '.join(_SWEEP)}")
    add("--json", type=Path, help="write the measurements here")
    add("--load", type=Path, nargs="+", metavar="JSON", help="show these measurements instead of taking new ones")
    add("--peer-cache", type=Path, help="where torch.compile keeps whole models; default: it starts cold")
    add("--chart", type=Path, help="draw the speedups into this .svg or .png file")
    options = parser.parse_args()
    names = [*_FAMILIES, *(entry.name for entry in ENTRIES)]
    if unknown := [name for name in options.only if name not in names]:
        parser.error(f"no workload is called {unknown[0]}. Choose from {', '.join(names)}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU and a CUDA build of torch")
    if options.chart and not importlib.util.find_spec("matplotlib"):
        parser.error("--chart needs matplotlib: pip install '.[bench]'")
    if options.overheads is None:
        options.overheads = not options.only
    return options


def _machine(options):
    if options.device == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    processor = f"{model[1] if model else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
    return f"{processor}, {options.threads} threads, torch {torch.__version__}"


def _progress(text, end="\n"):
    print(text, end=end, file=sys.stderr, flush=True)


def _run_again(options, entries, flags, environment, scratch):
    output = Path(scratch, "sweep.json")
    output.unlink(missing_ok=True)
    command = [sys.executable, "-m", "benchmark", *(entry.name for entry in entries), "--peers", *options.peers]
    command += [f"--{name}={getattr(options, name)}" for name in ("device", "threads", "scale", "seconds")]
    command += ["--no-backward", "--no-dynamic", f"--json={output}", *flags]
    status = subprocess.run(command, env=os.environ | environment, stdout=subprocess.DEVNULL).returncode
    if not output.exists():
        # What has been measured so far is too costly to lose.
        failure = {"name": "all", "family": "", "skipped": f"the process ended with status {status}"}
        return {"scale": options.scale, "rows": [failure]}
    return json.loads(output.read_text())


def _measure(options, scratch):
    # Compile times are taken with cold caches.
    os.environ.update(KCOMPILE_CACHE_DIR=f"{scratch}/kcompile", TORCHINDUCTOR_CACHE_DIR=f"{scratch}/inductor")
    torch.set_num_threads(options.threads)
    entries = [entry for entry in ENTRIES if not options.only or {entry.name, entry.family} & set(options.only)]
    run = {"machine": _machine(options), "scale": options.scale, "bandwidth": memory.bandwidth(options.device)}
    _progress(f"{run['machine']}\nstarting the compilers")
    cold = overheads.before_any_compilation(options) if options.overheads else {}
    if options.overheads or any(entry.family != streams.FAMILY for entry in entries):
        overheads.warm_up(options)

    run["rows"] = []
    for number, entry in enumerate(entries, 1):
        _progress(f"[{number:2}/{len(entries)}] {entry.name:<24}", end="")
        row = (streams if entry.family == streams.FAMILY else contest).measure(entry, options)
        run["rows"].append(row)
        phases = [f"{phase} {tables.times(results.speedup(row, phase))}" for phase in results.PHASES if phase in row]
        _progress(row.get("skipped") or ", ".join(phases))
    if not options.only or by_hand.FAMILY in options.only:
        _progress("against C")
        run["rows"] += by_hand.measure(options, scratch)
    if options.overheads:
        _progress("overheads")
        run["overheads"] = cold | overheads.after_the_first_compilation(options)
    if options.sweep and (swept := [entry for entry in entries if entry.family in results.MAIN_FAMILIES]):
        run["sweep"] = {label: _run_again(options, swept, *change, scratch) for label, change in _SWEEP.items()}
    return run


def main():
    options = _parse()
    if "GLIBC_TUNABLES" not in os.environ and not options.load:
        # The allocator is set up when a process starts. Without this, page faults would flatter us.
        os.execve(sys.executable, sys.orig_argv, os.environ | streams.ENVIRONMENT)
    if options.load:
        runs = [json.loads(path.read_text()) for path in options.load]
        run = {key: value for each in runs for key, value in each.items()}
        run["rows"] = [row for each in runs for row in each["rows"]]
    else:
        with tempfile.TemporaryDirectory(prefix="kcompile-benchmark-") as scratch:
            run = _measure(options, scratch)
    print("\n" + tables.markdown(run), end="")
    if options.json:
        options.json.write_text(json.dumps(run, indent=1))
    if options.chart:
        from benchmark import chart

        chart.draw(run, options.chart)
    runs = [run, *run.get("sweep", {}).values()]
    ours = [note for one in runs for _, who, note in results.notes(one) if who.startswith(contest.OURS)]
    ran, raced, _ = results.models(run)
    return int(any(note.startswith("WRONG") for note in ours) or len(ran) < raced)


if __name__ == "__main__":
    sys.exit(main())
