"""Trains MACE, unmodified, on energies and forces for a few steps: in eager, and compiled for the CPU.

Each step has a new batch of molecules, so that the numbers of atoms and edges keep changing. The labels come from a
Morse potential. Needs mace-torch.
"""

import argparse
import copy
import statistics
import time

import torch
import torch.nn.functional as F
from benchmark.models import MODELS

import kcompile
from kcompile.cli.timing import duration

WARM_UP = 3  # The steps that are not timed: we compile during them, and TorchScript optimises eager's.


def labelled(batch: dict[str, torch.Tensor]) -> tuple[dict[str, torch.Tensor], torch.Tensor, torch.Tensor]:
    positions, (src, dst) = batch["positions"], batch["edge_index"]
    pairs = 0.05 * ((1 - torch.exp(1.6 - (positions[src] - positions[dst]).norm(dim=1))) ** 2 - 1)
    energy = pairs.new_zeros(len(batch["ptr"]) - 1).index_add(0, batch["batch"][src], pairs)
    return batch, energy.detach(), -torch.autograd.grad(energy.sum(), positions)[0]


def train(model: torch.nn.Module, data: list[tuple]) -> tuple[list[float], list[float]]:
    """The loss and the seconds of each step."""
    # With a smaller eps, Adam would turn the rounding of a gradient near zero into a whole step.
    optimizer, losses, seconds = torch.optim.Adam(model.parameters(), lr=0.02, eps=1e-4), [], []
    for batch, energy, forces in copy.deepcopy(data):
        start, atoms = time.perf_counter(), batch["ptr"].diff()
        optimizer.zero_grad()
        output = model(batch, training=True)
        loss = F.mse_loss(output["energy"] / atoms, energy / atoms) + 10 * F.mse_loss(output["forces"], forces)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return losses, seconds


def main(steps: int = 10, scale: float = 1.0, **sizes: int) -> None:
    torch.manual_seed(0)
    data = [labelled(MODELS["mace"].inputs(scale)[0]) for _ in range(steps)]
    model = MODELS["mace"].build(**sizes)
    compiled = kcompile.compile(copy.deepcopy(model), target="cpu")
    print("Training in eager, then compiling and training again.", flush=True)
    (eager_losses, eager_seconds), (losses, seconds) = train(model, data), train(compiled, data)

    print("step  atoms  edges  eager's loss  compiled loss")
    for step, (batch, _, _) in enumerate(data):
        atoms, edges = len(batch["positions"]), batch["edge_index"].size(1)
        print(f"{step:4}  {atoms:5}  {edges:5}  {eager_losses[step]:12.6f}  {losses[step]:13.6f}")
    torch.testing.assert_close(losses, eager_losses, rtol=1e-3, atol=0)
    torch.testing.assert_close(list(compiled.parameters()), list(model.parameters()), rtol=1e-3, atol=1e-4)
    ours, theirs = statistics.median(seconds[WARM_UP:]), statistics.median(eager_seconds[WARM_UP:])
    print("The losses and the trained weights agree with eager's.")
    print(f"{kcompile.compilations(compiled)} compilations, within the first {duration(sum(seconds[:WARM_UP]))}.")
    print(f"A step takes {duration(ours)} compiled, and {duration(theirs)} in eager: {theirs / ours:.2f}× as fast.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--width", type=int, default=64, help="the channels of each atom's features")
    options = parser.parse_args()
    if options.steps <= WARM_UP or options.width < 1:
        parser.error(f"--steps must be more than the {WARM_UP} that warm up, and --width at least 1")
    main(**vars(options))
