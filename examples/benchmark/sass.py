"""What NVIDIA's assembler makes of PTX. It needs ptxas and nvdisasm, and no GPU."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple


def tool(name):
    """The path of one of NVIDIA's programs, on PATH, in a wheel or in the toolkit; None if there is none."""
    wheels = (os.path.join(root, "nvidia/cu13/bin") for root in sys.path)
    return shutil.which(name, path=os.pathsep.join([os.environ.get("PATH", ""), *wheels, "/usr/local/cuda/bin"]))


class Assembled(NamedTuple):
    registers: int  # the most that one kernel uses
    spilled: int  # bytes, in all kernels
    cubin: bytes


def _run(name, given, *options):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "given").write_bytes(given)
        done = subprocess.run([tool(name), *options, "given"], cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr)
        made = Path(folder, "elf.o")
        return done, made.read_bytes() if made.exists() else b""


def assemble(ptx, arch):
    done, cubin = _run("ptxas", ptx.encode(), "-v", f"-arch={arch}")
    registers, spills = (re.findall(words, done.stderr) for words in (r"Used (\d+) reg", r"(\d+) bytes spill stores"))
    return Assembled(max(map(int, registers)), sum(map(int, spills)), cubin)


def opcodes(ptx, arch):
    """The instructions of all kernels in order, each with its modifiers, such as LDG.E.128."""
    done, _ = _run("nvdisasm", assemble(ptx, arch).cubin, "--print-code")
    return re.findall(r"^\s+/\*[0-9a-f]+\*/\s+(?:@!?U?P\w+ )?([A-Z][\w.]*)", done.stdout, re.M)
