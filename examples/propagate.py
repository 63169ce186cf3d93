"""Message passing on a graph: a gather, a product, a scatter and a relu, compiled and run beside eager.

Run it with `make demo`, or try `kcompile examples/propagate.py --emit ptx`.
"""

import timeit

import torch

import kcompile


@kcompile.compile
def propagate(x, src, dst, w):
    return torch.zeros_like(x).index_add(0, dst, x[src] * w[:, None]).relu()


def get_inputs(nodes=100_000, edges=1_000_000, width=64):
    src, dst = torch.randint(nodes, (2, edges))
    return [torch.randn(nodes, width), src, dst, torch.rand(edges)]


def main():
    x, src, dst, w = inputs = get_inputs()
    eager = propagate.__wrapped__
    print(f"{len(x):,} nodes, {len(src):,} edges, width {x.size(1)}, {torch.get_num_threads()} threads\n")
    print(kcompile.explain(propagate, *inputs))

    torch.testing.assert_close(propagate(*inputs), eager(*inputs))
    print("\nThe result is eager's.")
    theirs = min(timeit.repeat(lambda: eager(*inputs), number=1, repeat=5))
    ours = min(timeit.repeat(lambda: propagate(*inputs), number=1, repeat=5))
    print(f"eager {theirs * 1e3:.1f} ms, kcompile {ours * 1e3:.1f} ms: {theirs / ours:.1f} times as fast")

    ptx = kcompile.emit(kcompile.compile(eager, target="cuda"), "ptx", *inputs)
    print(f"For a GPU, the same function is {len(ptx.splitlines())} lines of PTX.")

    dst[12_345] = len(x)
    try:
        propagate(x, src, dst, w)
    except kcompile.BoundsError as error:
        print(f"\nA bad index is caught:\n{error}")


if __name__ == "__main__":
    main()
