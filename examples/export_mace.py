"""Exports MACE, unmodified, and runs molecular dynamics with it from C: export/md.c. Needs mace-torch and `cc`.

The weights are random, so the motion means nothing. But the forces must be eager's, and the energy must be conserved
while atoms pass in and out of each other's cutoff.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from benchmark.models import MODELS, radius_graph

import kcompile
from kcompile import spec

SOURCE = Path(__file__).parent / "export" / "md.c"
# One cluster, with any numbers of atoms and edges. The parameters in C come in this order.
DATA = {
    "positions": spec("f64[atoms,3]"),
    "node_attrs": spec("f64[atoms,4]"),
    "edge_index": spec("i64[2,edges]"),
    "shifts": spec("f64[edges,3]"),
    "batch": spec("i64[atoms]"),
    "ptr": spec("i64[2]"),
    "head": spec("i64[1]"),
    "cell": spec("f64[3,3]"),
}


def in_eager(model: torch.nn.Module, elements: torch.Tensor, positions: torch.Tensor) -> dict[str, torch.Tensor]:
    edges = radius_graph(positions, 5.0)
    data = {"positions": positions.clone(), "node_attrs": F.one_hot(elements, 4).double(), "edge_index": edges}
    data |= {"shifts": torch.zeros(edges.size(1), 3), "batch": torch.zeros_like(elements), "cell": torch.zeros(3, 3)}
    return model(data | {"ptr": torch.tensor([0, len(elements)]), "head": torch.tensor([0])})


def table(output: str, label: str) -> torch.Tensor:
    rows = [line.split()[1:] for line in output.splitlines() if line.startswith(label)]
    return torch.tensor([[float(word) for word in row] for row in rows])


def main(folder: Path, steps: int = 200, flags: tuple[str, ...] = (), **sizes: int) -> None:
    torch.manual_seed(0)
    model = MODELS["mace_md"].build(**sizes)
    print("Exporting, and building md.c.", flush=True)
    kcompile.export(model, folder / "mace", DATA, name="mace", sizes={"atoms": 64, "edges": 1500})
    build = ["cc", "-O2", SOURCE, f"-I{folder / 'mace'}", folder / "mace" / "mace.o", "-o", folder / "md", "-lm"]
    subprocess.run([*build, "-Wl,--no-as-needed", "-fopenmp", *flags], check=True)

    start = torch.cartesian_prod(*[torch.arange(4.0)] * 2, torch.arange(3.0)) * 2.2 + 0.1 * torch.randn(48, 3)
    elements, velocities = torch.randint(4, (48,)), 0.2 * torch.randn(48, 3)
    rows = torch.cat([start, velocities], 1).tolist()
    text = "\n".join(["48", *(" ".join(map(str, [z, *row])) for z, row in zip(elements.tolist(), rows, strict=True))])
    done = subprocess.run(
        [folder / "md", str(steps), "0.01"], input=text, stdout=subprocess.PIPE, text=True, check=True
    )

    (_, edges, potential, kinetic), atoms = table(done.stdout, "step").T, table(done.stdout, "atom")
    total = potential + kinetic
    print("step  edges     potential       kinetic         total")
    for step in range(0, steps + 1, max(steps // 10, 1)):
        print(f"{step:4}  {edges[step]:5.0f}  {potential[step]:12.8f}  {kinetic[step]:12.8f}  {total[step]:12.8f}")
    drift, exchanged = (float(energies.max() - energies.min()) for energies in (total, potential))
    print(f"The total energy varies by {drift:.1e}, and the potential energy by {exchanged:.1e}.")
    assert drift < 1e-3 * exchanged, "the energy is not conserved"
    assert len(edges.unique()) > 1, "the neighbours never changed"
    expected = in_eager(model, elements, atoms[:, :3])
    torch.testing.assert_close(
        (potential[-1:], atoms[:, 3:]), (expected["energy"], expected["forces"]), rtol=1e-9, atol=1e-12
    )
    print(f"The last forces differ from eager's by at most {(atoms[:, 3:] - expected['forces']).abs().max():.1e}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--width", type=int, default=64, help="the channels of each atom's features")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave the export and the program here")
    options = parser.parse_args()
    if options.steps < 10 or options.width < 1:
        parser.error("--steps must be at least 10, and --width at least 1")
    torch.set_default_dtype(torch.float64)
    with tempfile.TemporaryDirectory() as scratch:
        main(options.keep or Path(scratch), options.steps, width=options.width)
