"""How long each whole model takes to compile: with a cold cache, and again in a second process.

    python -m benchmark.compile_times [NAME ...]

Each process runs five steps on inputs of changing sizes, and checks them against eager.
"""

import json
import subprocess
import sys
import tempfile

import kcompile
from benchmark import streams
from benchmark.contest import PEERS
from benchmark.models import MODELS


def _steps(name):
    """The seconds of each step, and the number of compilations."""
    model = MODELS[name]
    eager, ours = (streams.Contender(model.build, wrap, "cpu") for wrap in (PEERS["eager"], kcompile.compile))
    stream = [streams.draw(model, seed, 1.0, "cpu") for seed in range(streams.WARMING)]
    return [streams.warm(ours, [args], eager, "cpu") for args in stream], kcompile.compilations(ours.call)


def _in_a_new_process(name, folder):
    command = [sys.executable, "-m", __spec__.name, "--child", name]
    done = subprocess.run(command, env=streams.environment(folder), stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def row(name):
    with tempfile.TemporaryDirectory(prefix="kcompile-benchmark-") as folder:
        (cold, compilations), (again, _) = (_in_a_new_process(name, folder) for _ in range(2))
    times = f"{sum(cold):.1f} s | {cold[0]:.1f} s | {again[0]:.1f} s"
    return f"| {name} | {compilations} | {times} | {again[0] / cold[0]:.2f} |"


def main(names):
    known = [name for name, model in MODELS.items() if model.family == streams.FAMILY]
    if unknown := [name for name in names if name not in known]:
        sys.exit(f"no model is called {unknown[0]}. Choose from {', '.join(known)}")
    print("| model | compilations | five steps | first step | in a second process | over the cold one |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in names or known:
        print(row(name), flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(_steps(sys.argv[2])))
    else:
        main(sys.argv[1:])
