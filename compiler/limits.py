"""How much kcompile takes on. Each limit is far above real programs, and passing one is a quick `CompileError`."""

OPS = 20_000  # torch ops traced for one function, with loops unrolled and gradients included
UNROLLED_STEPS = 2_000  # steps of one loop over tensors that cannot stay a loop
RANK = 16  # dimensions of a tensor
VARIANTS = 128  # compilations of one function
FORKS = 6  # branches on one path that cannot be merged, which `explain` follows both ways when it has no data
