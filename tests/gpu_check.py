"""`make gpu-check`: everything that needs a real GPU, in stages of under 8 minutes, without a network.

The most informative stage comes first. Each writes its log as it goes, and then a line of summary.md. A command that
fails, overruns its stage or cannot run counts as failed, and the later ones still run. With --target=cuda-sim this is a
rehearsal, which needs no GPU. Only the standard library is imported here, since the rest may have to be unpacked first.
"""

import argparse
import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WHEELS, SITE = ROOT / ".wheels", ROOT / "build/gpu-site"
PYTHON, TESTS = sys.executable, "tests/backends/cuda"
POTENTIALS = ["schnet_md", "mace_md", "schnet", "mace", "dimenet"]
NETWORKS = ["gine", "gatv2", "edgeconv", "meshgraphnet", "rgcn"]
OTHER_MODELS = ["dlrm", "mixtral_block", "fem_solve", "mpm"]
GRACE = 15  # seconds for an interrupted command to say what it found


def stages(target, results):
    """The commands of each stage. Those of a stage that a rehearsal cannot run are an empty list."""
    pytest = [PYTHON, "-m", "pytest", "--verbose", "--tb=short", "-p", "no:cacheprovider", f"--targets={target}"]
    workers = (
        [f"--numprocesses={min(os.cpu_count(), 12)}"]
        if os.cpu_count() > 2 and importlib.util.find_spec("xdist")
        else []
    )
    is_real = target == "cuda"

    def on_hardware(*options):
        return [[*pytest, *options]] * is_real

    def sanitized(tool):
        found = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
        chosen = "rows or tail or scans or outgrows or extremes or tile"
        # With torch's caching allocator, a sanitizer would see one large allocation and no tensor's end.
        sanitizer = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", found, f"--tool={tool}", "--error-exitcode=1"]
        return [*sanitizer, "--kernel-name", "kns=k_", *pytest, "--only-targeted", TESTS, "-k", chosen]

    def race(label, *names):
        if not is_real:
            return [PYTHON, "examples/gpu_counts.py", *names]
        options = ["--device=cuda", "--no-dynamic", f"--json={results / label}.json"]
        return [PYTHON, "-m", "benchmark", *names, *options]

    return {
        "launch": [
            [PYTHON, "-m", "kcompile.cli", "doctor"],
            *on_hardware(f"{TESTS}/test_launches.py"),
            [*pytest, f"{TESTS}/test_cupy_driver.py", f"{TESTS}/test_tracing.py"],
        ],
        "differential": [[*pytest, *workers, "--only-targeted", "--continue-on-collection-errors"]],
        "failures": [*on_hardware(f"{TESTS}/test_failures.py"), [*pytest, f"{TESTS}/test_checks.py"]],
        "sanitizer": [sanitized(tool) for tool in ("memcheck", "racecheck") if is_real],
        "simulator": on_hardware(f"{TESTS}/test_simulator_against_hardware.py"),
        "gradients": [[*pytest, *workers, "-m", "large", "--only-targeted", f"{TESTS}/test_models_on_gpus.py"]],
        "irregular": [race("irregular", "irregular")],
        "dense": [race("dense", "dense")],
        "potentials": [race(name, name) for name in POTENTIALS],
        "networks": [race(name, name) for name in NETWORKS],
        "models": [race(name, name) for name in OTHER_MODELS],
    }


def prepared():
    """The environment in which kcompile imports, with the wheels that `make gpu-wheels` has gathered."""
    shutil.rmtree(SITE, ignore_errors=True)
    for wheel in WHEELS.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(SITE)
    paths = [ROOT / "build/linked", ROOT / "examples", SITE]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONUNBUFFERED": "1"}
    if subprocess.run([PYTHON, "-c", "import kcompile.python.variants, llvmlite, pytest"], env=environment).returncode:
        sys.exit("A package is missing. Run `make gpu-wheels` where there is a network, and bring .wheels along.")
    return environment


def run(command, seconds, environment, log):
    """Copies the command's output to the log and the terminal, and says how it ended."""
    if seconds <= GRACE:
        return "FAILED: not started in time"
    options = dict(env=environment, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, process_group=0)
    process = subprocess.Popen(command, **options)

    def copy():
        while text := process.stdout.read1():
            for stream in (log, sys.stdout.buffer):
                stream.write(text)
                stream.flush()

    copier = threading.Thread(target=copy, daemon=True)
    copier.start()
    try:
        return "FAILED" if process.wait(seconds - GRACE) else "passed"
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # pytest then prints the failures so far
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE - 2)
        return "FAILED: out of time"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        copier.join(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    names = list(stages("cuda", ROOT))
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(names)}; default: all")
    parser.add_argument("--target", choices=("cuda", "cuda-sim"), default="cuda")
    parser.add_argument("--results", type=Path, default=ROOT / "build/gpu-check", help="the folder for the logs")
    parser.add_argument("--seconds", type=int, default=460, help="for each stage")
    options = parser.parse_args()
    if unknown := [name for name in options.stages if name not in names]:
        parser.error(f"no stage is called {unknown[0]}. Choose from {', '.join(names)}")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # in a background job, commands would ignore it
    environment, results = prepared(), options.results.resolve()
    asking = "from kcompile import backend; backend.find('cuda').check_available()"
    if options.target == "cuda" and subprocess.run([PYTHON, "-c", asking], env=environment).returncode:
        sys.exit("gpu-check needs a GPU. To rehearse it without one: make gpu-check ARGS=--target=cuda-sim")
    results.mkdir(parents=True, exist_ok=True)
    lines = []
    for name in options.stages or names:
        deadline, commands = time.monotonic() + options.seconds, stages(options.target, results)[name]
        with open(results / f"{name}.log", "wb") as log, open(results / "summary.md", "a", buffering=1) as summary:
            for command in commands or [None]:
                spelled = " ".join(command or ["nothing"]).replace(PYTHON, "python")
                print(f"== {name}: {spelled}", flush=True)
                outcome = run(command, deadline - time.monotonic(), environment, log) if command else "needs a GPU"
                lines.append(f"- {name} on {options.target}: {outcome}. `{spelled}`")
                print(lines[-1], file=summary)
    print(*lines, sep="\n")
    return int(any("FAILED" in line for line in lines))


if __name__ == "__main__":
    sys.exit(main())
