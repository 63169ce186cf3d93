"""PyTorch's own OpInfo samples through kcompile. `make conformance` runs this and rewrites docs/ops.md.

The ops run in a forked process, so that a crash is a finding and not the end of the run.
"""

import argparse
import collections
import multiprocessing
import random
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from torch.testing._internal.common_methods_invocations import op_db, wrapper_set_seed
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import kcompile
from kcompile.compare import differences

STATUSES = ("generated", "library", "refused", "wrong", "crashed")
SECONDS_FOR_AN_OP = 300


class Verdict(NamedTuple):
    status: str
    detail: str = ""


def name_of(op):
    return f"{op.name}.{op.variant_test_name}" if op.variant_test_name else op.name


def is_deterministic(op):
    """Random ops reseed inside their OpInfo, and the empty ones give whatever memory holds."""
    reseeds = wrapper_set_seed.__name__ in getattr(getattr(op.op, "__code__", None), "co_names", ())
    return not reseeds and not getattr(op, "has_nondeterministic_output", False) and "empty" not in op.name


def ops(dtype):
    return {name_of(op): op for op in op_db if dtype in op.supported_dtypes("cpu") and is_deterministic(op)}


def as_function(op, sample):
    """A function of the sample's tensors alone, and those tensors."""
    leaves, structure = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    constants = [None if place in places else leaf for place, leaf in enumerate(leaves)]
    function = op.op

    def call(*tensors):
        given = dict(zip(places, tensors, strict=True))
        args, kwargs = tree_unflatten([given.get(place, leaf) for place, leaf in enumerate(constants)], structure)
        return function(*args, **kwargs)

    return call, [leaves[place] for place in places]


def is_dense(value):
    return all(leaf.layout == torch.strided for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor))


def judge_sample(op, sample, target, grad):
    """None for a sample that eager itself cannot run, or whose result is sparse."""
    function, tensors = as_function(op, sample)
    try:
        if not is_dense(function(*kcompile.compare.replicate(tensors))):
            return None
        if differences(function, function, tensors, grad=grad):
            return None
    except Exception:
        return None
    compiled = kcompile.compile(function, target=target)
    try:
        found = differences(function, compiled, tensors, grad=grad)
        calls = kcompile.explain(compiled, *kcompile.compare.replicate(tensors)).library_calls
    except kcompile.CompileError as error:
        return Verdict("refused", str(error).partition("\n")[0])
    except Exception as error:
        return Verdict("crashed", f"{type(error).__name__}: {str(error)[:300]} on {sample.summary()}")
    if found:
        return Verdict("wrong", f"{found[0]} on {sample.summary()}")
    names = sorted({call.name.split(".")[1] for call in calls})
    return Verdict("library", ", ".join(names)) if names else Verdict("generated")


def judge_refusal(op, sample, target):
    """What eager refuses, we must refuse."""
    function, tensors = as_function(op, sample)
    for candidate in (function, kcompile.compile(function, target=target)):
        try:
            candidate(*kcompile.compare.replicate(tensors))
        except Exception:
            continue
        return None if candidate is function else Verdict("wrong", f"eager refuses {sample.summary()}")
    return None


def judge(op, dtype, samples, target="cpu", grad=False, seed=0):
    """The worst verdict over some of an op's samples and of the inputs that eager refuses."""

    def some(items):
        items = list(items)
        return random.Random(seed).sample(items, min(samples, len(items)))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(seed)
        grad = grad and op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        valid = some(op.sample_inputs("cpu", dtype, requires_grad=grad))
        verdicts = [judge_sample(op, sample, target, grad) for sample in valid]
        if op.error_inputs_func and dtype is torch.float32 and not grad:
            verdicts += [judge_refusal(op, error.sample_input, target) for error in some(op.error_inputs("cpu"))]
    return max(filter(None, verdicts), key=lambda verdict: STATUSES.index(verdict.status), default=None)


def judge_apart(ops, *options):
    """A verdict for each op. They share a process until one of them ends it."""
    context, remaining = multiprocessing.get_context("fork"), collections.deque(ops)

    def work(sender):
        for op in remaining:
            sender.send(judge(op, *options))

    while remaining:
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=work, args=[sender])
        process.start()
        sender.close()
        try:
            while remaining and receiver.poll(SECONDS_FOR_AN_OP):
                verdict = receiver.recv()
                yield remaining.popleft(), verdict
        except EOFError:
            pass
        finally:
            process.kill()
            process.join()
        if remaining:
            yield remaining.popleft(), Verdict("crashed", "the process ended, or did not finish")


def summary(verdicts):
    counts = collections.Counter(verdict.status for verdict in verdicts.values())
    return [(status, counts[status], f"{counts[status] / len(verdicts):.1%}") for status in STATUSES]


def page(verdicts, options):
    lines = [
        "# Ops",
        "",
        f"`make conformance` writes this page. It compiles up to {options.samples} of PyTorch's own OpInfo samples for",
        f"each deterministic {options.dtype} op with dense results, on torch {torch.__version__} and the target",
        f'"{options.target}", and compares with eager. It also checks that inputs which eager refuses are refused.',
        "An op is listed under its worst sample. [Adding an op](adding-an-op.md) says how one becomes generated code.",
        "",
        "| Outcome | Ops | Share |",
        "|---|--:|--:|",
        *(f"| {status} | {count} | {share} |" for status, count, share in summary(verdicts)),
        "",
        "## Generated code",
        "",
        ", ".join(f"`{name}`" for name, verdict in verdicts.items() if verdict.status == "generated"),
    ]
    headings = {"library": "Library calls", "refused": "Refused", "wrong": "Wrong", "crashed": "Crashed"}
    for status, heading in headings.items():
        rows = [(name, v.detail.replace("|", "\\|")) for name, v in verdicts.items() if v.status == status]
        if rows:
            lines += ["", f"## {heading}", "", f"| Op | {'Calls' if status == 'library' else 'Why'} |", "|---|---|"]
            lines += [f"| `{name}` | {detail} |" for name, detail in rows]
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="ops to run; all by default")
    parser.add_argument("--samples", type=int, default=2, help="at most this many for each op")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--grad", action="store_true", help="compare gradients too")
    parser.add_argument("--part", default="1/1", help="such as 2/5: the second of every five ops")
    parser.add_argument("--page", type=Path, help="where to write the table")
    options = parser.parse_args()

    dtype, (part, parts) = getattr(torch, options.dtype), map(int, options.part.split("/"))
    chosen = [op for name, op in sorted(ops(dtype).items()) if not options.names or name in options.names]
    # Threads do not survive a fork.
    torch.set_num_threads(1)
    verdicts = {}
    settings = dtype, options.samples, options.target, options.grad, options.seed
    for op, verdict in judge_apart(chosen[part - 1 :: parts], *settings):
        if verdict:
            verdicts[name_of(op)] = verdict
            print(name_of(op), *verdict, flush=True)
    for row in summary(verdicts):
        print(*row)
    if options.page:
        options.page.write_text(page(verdicts, options))
    return any(verdict.status in ("wrong", "crashed") for verdict in verdicts.values())


if __name__ == "__main__":
    sys.exit(main())
