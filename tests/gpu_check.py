"""`make gpu-check`: everything that needs a real GPU, in under 8 minutes, without a network.

Each step has its share of the time. One that overruns it, or that cannot run, counts as failed.
"""

import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import time

import torch

PYTEST = [sys.executable, "-m", "pytest", "--quiet", "--targets=cuda"]
WORKERS = [f"--numprocesses={min(os.cpu_count(), 12)}"] if importlib.util.find_spec("xdist") else []
SANITIZED = [*PYTEST, "tests/backends/cuda/test_schedules.py", "-k", "rows or tail or scans or outgrows or extremes"]


def sanitizer(tool):
    found = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    return [found, f"--tool={tool}", "--error-exitcode=1", "--kernel-name", "kns=k_", *SANITIZED]


STEPS = {
    "doctor": (20, [sys.executable, "-m", "kcompile.cli", "doctor"]),
    "hardware": (45, [*PYTEST, "tests/backends/cuda/test_hardware.py"]),
    "differential tests": (150, [*PYTEST, *WORKERS, "-k", "([cuda or -cuda) and not cuda-sim"]),
    "memcheck": (45, sanitizer("memcheck")),
    "racecheck": (45, sanitizer("racecheck")),
    "benchmark": (
        165,
        [sys.executable, "-m", "benchmark", "--device=cuda", "--no-backward", "--no-dynamic", "irregular", "dense"],
    ),
}


def run(command, seconds):
    # With torch's caching allocator, a sanitizer would see one large allocation and no tensor's end.
    uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if "--error-exitcode=1" in command else {}
    try:
        process = subprocess.Popen(command, env=os.environ | uncached, process_group=0)
    except FileNotFoundError:
        return f"FAILED: {command[0]} is missing"
    try:
        return "FAILED" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        return "FAILED: out of time"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


def main():
    if not torch.cuda.is_available():
        sys.exit("gpu-check needs a GPU and a CUDA build of torch. `kcompile doctor` says what is missing.")
    outcomes, deadline = {}, time.monotonic()
    for name, (seconds, command) in STEPS.items():
        print(f"== {name}", flush=True)
        deadline += seconds  # what a step leaves over goes to the next
        outcomes[name] = run(command, deadline - time.monotonic())
    print(*(f"{name:20}{outcome}" for name, outcome in outcomes.items()), sep="\n")
    return int(set(outcomes.values()) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
