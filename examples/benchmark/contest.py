"""Measures one entry: compiles it with each contender, checks each result against eager, then races them."""

from functools import partial

import torch

from benchmark import memory, workloads
from kcompile.cli.timing import race, seconds
from kcompile.compare import cotangent, differences, replicate, tensors

OURS = "kcompile"
DYNAMIC = "kcompile, dynamic sizes"
PEERS = {"eager": lambda eager: eager, "torch.compile": torch.compile}


def with_gradients(args, mutates=()):
    """Copies of the arguments, in which each dense float tensor that is only read requires a gradient."""
    args = replicate(args)
    for position, arg in enumerate(args):
        if torch.is_tensor(arg) and arg.is_floating_point() and arg.layout == torch.strided and position not in mutates:
            arg.requires_grad_()
    return args


def _training_step(fn, args):
    parameters = list(fn.parameters()) if isinstance(fn, torch.nn.Module) else []
    inputs = [tensor for tensor in (*tensors(args), *parameters) if tensor.requires_grad]
    cotangents = []

    def step():
        outputs = [output for output in tensors(fn(*args)) if output.requires_grad]
        if not cotangents:
            cotangents.extend(cotangent(output, position) for position, output in enumerate(outputs))
        return torch.autograd.grad(outputs, inputs, cotangents, allow_unused=True)

    return step


def first_line(error):
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def _heat(entry, contenders, args, options, *, backward):
    """Times, peak bytes and notes by contender. One that fails has only a note, as has a wrong one of ours."""
    eager = contenders["eager"]
    calls, first, notes = {}, {}, {}
    for name, fn in contenders.items():
        # Contenders share their arguments unless they change them, so that they meet the same memory.
        own = replicate(args) if entry.mutates else args
        call = _training_step(fn, own) if backward else partial(fn, *own)
        try:
            first[name] = seconds(call, device=options.device)
            found = [] if fn is eager else differences(eager, fn, args, grad=backward)
        except Exception as error:  # Whatever a contender raises is its result.
            notes[name] = f"cannot compile: {first_line(error)}"
            continue
        if found:
            hint = " (one ulp can flip a selection here)" if entry.name in workloads.DISCONTINUOUS else ""
            notes[name] = f"WRONG: {found[0]}{hint}"
        if not (found and name.startswith(OURS)):
            calls[name] = call
    times = race(calls, options.seconds, options.device)
    return {
        "seconds": times,
        "compile_seconds": {name: max(0.0, first[name] - times[name]) for name in times if name != "eager"},
        "peak_bytes": {name: memory.peak_bytes(call, options.device) for name, call in calls.items()},
        "notes": notes,
    }


def _made_dynamic(entry, eager, options):
    """A compiled function that has seen other sizes, so that it compiles the measured ones as dynamic."""
    fn = entry.make_ours(eager)
    other = replicate(entry.make_args(options.scale / 4), device=options.device)
    primed = False

    def call(*args):
        nonlocal primed
        if not primed:
            fn(*other)
            primed = True
        return fn(*args)

    return call


def measure(entry, options):
    torch.manual_seed(0)
    torch.compiler.reset()
    row = {"name": entry.name, "family": entry.family}
    makers = {name: PEERS[name] for name in ("eager", *options.peers) if name not in entry.unfit}
    try:
        eager = entry.make_eager()
        if isinstance(eager, torch.nn.Module):
            eager.to(options.device)
        contenders = {name: make(eager) for name, make in makers.items()} | {OURS: entry.make_ours(eager)}
        contenders |= {name: make() for name, make in entry.rivals.items() if options.device == "cpu"}
    except ImportError as error:
        return row | {"skipped": f"needs {error.name}: pip install '.[bench]'"}
    args = replicate(entry.make_args(options.scale), device=options.device)

    wants_dynamic = options.dynamic and entry.family in ("irregular", "dense")
    dynamic = {DYNAMIC: _made_dynamic(entry, eager, options)} if wants_dynamic else {}
    with torch.no_grad():
        row["forward"] = _heat(entry, contenders | dynamic, args, options, backward=False)
        written = eager(*replicate(args)), [args[position] for position in entry.mutates]
    row["bytes"] = memory.size_in_bytes((args, written))
    if options.backward and entry.backward:
        row["backward"] = _heat(entry, contenders, with_gradients(args, entry.mutates), options, backward=True)
    return row
