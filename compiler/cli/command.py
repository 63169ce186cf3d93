"""Reads the flags, and does what they ask with one function of one file."""

from __future__ import annotations

import argparse
import pkgutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

import kcompile
from kcompile import api, backend
from kcompile.cli import report, timing
from kcompile.cli.arguments import DEFAULT_SIZE, Arguments
from kcompile.cli.mistakes import UsageError, describe
from kcompile.cli.script import Script, is_compiled
from kcompile.compare import differences, replicate, tensors
from kcompile.inspection import STAGES, stages_and_explanation
from kcompile.options import Options

_DOCTOR = "kcompile.cli.doctor:main"
_EPILOG = """\
Without --arg, the arguments come from the file's get_inputs(). Without an action, --explain is meant.
`kcompile doctor` says which targets work on this machine, and how to mend the others."""


def _named_size(text: str) -> tuple[str, int]:
    name, _, number = (part.strip() for part in text.partition("="))
    if not name.isidentifier() or not number.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a name and a whole number, as in E=1000, not {text!r}")
    return name, int(number)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kcompile",
        description="Compiles a function or a module from a Python file.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("file", type=Path, metavar="FILE.py")
    parser.add_argument("--version", action="version", version=f"kcompile {version('kcompile')}")
    parser.add_argument("--traceback", action="store_true", help="show Python's traceback for an error")

    add = parser.add_argument_group("what to compile").add_argument
    add("--fn", metavar="NAME", help="the function or module class, if the file has no obvious one")
    add("--arg", action="extend", nargs="+", default=[], help="a tensor such as 'f32[1024,64]', or a Python literal")
    add("--size", action="append", type=_named_size, default=[], metavar="NAME=N", help=f"default: {DEFAULT_SIZE}")
    add("--target", help="cpu, cuda, cuda-sim or a plug-in; default: the function's own, or else cpu")
    add("--arch", help="the GPU architecture, such as sm_90")
    add("--strict", action="store_true", help="refuse library calls")

    add = parser.add_argument_group("what to do").add_argument
    add("--emit", choices=STAGES, metavar="STAGE", help=f"print one of {', '.join(STAGES)}")
    add("-o", "--output", type=Path, metavar="OUT", help="write what --emit prints to this file")
    add("--explain", action="store_true", help="list the kernels and library calls")
    add("--run", action="store_true", help="run it, and compare with eager torch")
    add("--bench", action="store_true", help="run it, and time it beside eager torch")
    add("--profile", action="store_true", help="run it, and time each kernel; with --report, draw the times too")
    add("--report", type=Path, metavar="OUT.html", help="write a page with the source beside each stage")
    add("--export", type=Path, metavar="FOLDER", help="write an object file and a C header that need no Python")
    add("--name", help="what --export calls the files and the C functions; default: model")
    add("--cpu", help="the processor that --export is for, such as x86-64-v3; default: this machine's")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else list(argv)
    if argv == ["doctor"]:
        return pkgutil.resolve_name(_DOCTOR)()
    parser = _parser()
    flags = parser.parse_args(argv)
    if flags.output and not flags.emit:
        parser.error("-o needs --emit STAGE")
    if (flags.name is not None or flags.cpu is not None) and not flags.export:
        parser.error("--name and --cpu need --export FOLDER")
    for written in filter(None, (flags.output, flags.report)):
        if written.resolve() == flags.file.resolve():
            parser.error(f"{written} is the file to compile, and would be overwritten")
    try:
        return _Job(flags).do()
    except BrokenPipeError:
        sys.stderr.close()  # The reader has had enough, as `head` does, and Python would complain on its way out.
        return 0
    except (Exception, SystemExit) as error:
        if flags.traceback:
            raise
        print(f"kcompile: {describe(error)}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1


class _Job:
    def __init__(self, flags: argparse.Namespace) -> None:
        self.flags = flags
        torch.manual_seed(0)
        self.script = Script(flags.file)
        self.name, found = self.script.function(flags.fn)
        own = api.unwrapped(found)[0].options if is_compiled(found) else Options()
        wants_gpu = flags.emit == "ptx" or flags.arch
        target = flags.target or own.target or ("cuda" if wants_gpu else "cpu")
        options = replace(own, target=target, arch=flags.arch or own.arch, strict=flags.strict or own.strict)
        self.backend = backend.find(target, options.arch)
        self.runs = flags.run or flags.bench or flags.profile
        if self.runs:
            self.backend.check_available()
        self.device = self.backend.tensor_device_type

        self.eager: Any = found.__wrapped__ if isinstance(found, api.Compiled | api.CompiledModule) else found
        if self.runs and isinstance(self.eager, torch.nn.Module):
            self.eager.to(self.device)
        self.compiled = kcompile.compile(self.eager, **asdict(options))
        self.args, self.kwargs = self._arguments()

    def _arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        flags, script = self.flags, self.script
        described = Arguments(flags.arg, dict(flags.size))
        if not flags.arg:
            found = script.inputs()
            if found is None:
                raise UsageError(
                    f"{script.path.name} has no get_inputs(). Define it, or give each argument with --arg."
                )
        elif self.runs or isinstance(self.eager, torch.nn.Module):
            found = described.as_random_tensors()
        else:
            found = described.as_specs(self.device)
        script.require_fit(self.name, self.eager, *found, "--arg" if flags.arg else "get_inputs()")
        return replicate(found, device=self.device) if self.runs and self.device != "cpu" else found

    def do(self) -> int:
        flags = self.flags
        if flags.emit:
            text = self._emit(flags.emit)
            if flags.output:
                flags.output.write_text(text, encoding="utf-8")
            else:
                print(text.rstrip("\n"))
        if flags.explain or not (flags.emit or flags.report or flags.export or self.runs):
            print(self._explain())
        profile = kcompile.profile(self.compiled, *self.args, **self.kwargs) if flags.profile else None
        if profile:
            print(profile)
        if flags.report:
            names = ("tensor", "loops", "host", *self.backend.stages)
            stages, explanation = stages_and_explanation(self.compiled, names, self.args, self.kwargs)
            page = report.page(self.name, self.backend.name, self.script.path, explanation, stages, profile)
            flags.report.write_text(page, encoding="utf-8")
        if (flags.run or flags.bench) and not self._run():
            return 1
        if flags.bench:
            self._bench()
        if flags.export:
            self._export()
        return 0

    def _emit(self, stage: str) -> str:
        return kcompile.emit(self.compiled, stage, *self.args, **self.kwargs)

    def _export(self) -> None:
        flags, described = self.flags, Arguments(self.flags.arg, dict(self.flags.size))
        args, kwargs = described.as_specs("cpu") if flags.arg else (self.args, self.kwargs)
        name = "model" if flags.name is None else flags.name
        options = {"name": name, "cpu": flags.cpu, "sizes": described.typical_sizes(), "kwargs": kwargs}
        kcompile.export(self.compiled, flags.export, *args, **options)
        print(f"{self.name} is exported as {flags.export / name}.o, which {flags.export / name}.h describes")

    def _explain(self) -> Any:
        return kcompile.explain(self.compiled, *self.args, **self.kwargs)

    def _call(self, function: Any) -> Any:
        args, kwargs = replicate((self.args, self.kwargs))
        return partial(function, *args, **kwargs)

    def _run(self) -> bool:
        parameters = list(self.eager.parameters()) if isinstance(self.eager, torch.nn.Module) else []
        grad = any(tensor.requires_grad for tensor in (*tensors((self.args, self.kwargs)), *parameters))
        # Ours goes first: where both refuse the arguments, our error names the line and the values.
        counts = self.backend.profile(self._call(self.compiled))
        if counts is None:
            self._call(self.compiled)()
        # A function that takes gradients itself, such as forces, may have used up the graph of its other results.
        grad = grad and self._eager_can(lambda: differences(self.eager, self.eager, self.args, self.kwargs, grad=True))
        found = (
            [] if is_compiled(self.eager) else differences(self.eager, self.compiled, self.args, self.kwargs, grad=grad)
        )
        if found:
            print("\n  ".join([f"{self.name} on {self.backend.name} DIFFERS from eager:", *found]))
        elif is_compiled(self.eager):
            print(f"{self.name} ran on {self.backend.name}. It is scalar code, with no eager form to compare with")
        else:
            print(f"{self.name} on {self.backend.name} matches eager{', gradients included' if grad else ''}")
        if counts:
            print(counts)
        return not found

    def _eager_can(self, attempt: Callable[[], object]) -> bool:
        try:
            if not is_compiled(self.eager):
                attempt()
        except RuntimeError:
            return False
        return True

    def _bench(self) -> None:
        functions = {"kcompile": self.compiled} | ({} if is_compiled(self.eager) else {"eager": self.eager})
        with torch.set_grad_enabled(not self._eager_can(torch.no_grad()(self._call(self.eager)))):
            times = timing.race({name: self._call(function) for name, function in functions.items()}, 1.0, self.device)
        figures = [f"{name} {timing.duration(seconds)}" for name, seconds in times.items()]
        figures += [f"{times['eager'] / times['kcompile']:.2f}x as fast"] if "eager" in times else []
        print(
            ", ".join(figures), f"({torch.get_num_threads()} threads)" if self.device == "cpu" else f"({self.device})"
        )
