"""Prints the table in docs/gpu.md: what the simulator counts for each workload, and what ptxas reports for sm_90.

PYTHONPATH=examples python examples/gpu_counts.py [SCALE]
"""

import sys
import warnings

from benchmark.sass import assemble
from benchmark.workloads import WORKLOADS

import kcompile
from kcompile.backends.cuda.simulator_driver import SIMULATOR
from kcompile.backends.simulator.counters import sector_use


def count(workload, scale):
    """The counters of each launch in one call."""
    with SIMULATOR.counting() as launches:
        kcompile.compile(workload.fn, target="cuda-sim")(*workload.make_args(scale))
    return launches


def main(scale):
    print("| Workload | Launches | kB read | kB written | Sector use | Atomics | Shared | Conflicts | Registers |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    for workload in WORKLOADS:
        launches = count(workload, scale)
        names = ("bytes_read", "bytes_written", "global_atomics", "shared_atomics", "bank_conflicts")
        read, written, *contention = (sum(getattr(launch, name) for launch in launches) for name in names)
        compiled = kcompile.compile(workload.fn, target="cuda", arch="sm_90")
        registers, *_ = assemble(kcompile.emit(compiled, "ptx", *workload.make_args(scale)), "sm_90")
        traffic = [f"{read // 1000:,}", f"{written // 1000:,}", f"{sector_use(launches):.0%}"]
        cells = [workload.name, len(launches), *traffic, *(f"{number:,}" for number in contention), registers]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Sparse CSR tensor support")
    main(float(sys.argv[1]) if len(sys.argv) > 1 else 0.1)
