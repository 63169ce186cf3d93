"""How much kcompile takes on. Each limit is far above real programs, and passing one is a quick `CompileError`."""

OPS = 20_000  # torch ops traced for one function, with loops unrolled and gradients included
UNROLLED_STEPS = 2_000  # steps of one loop over tensors that cannot stay a loop
RANK = 16  # dimensions of a tensor
VARIANTS = 128  # compilations of one function
PATHS = 16  # through those branches of one function whose arms cannot be merged
FORKS = 6  # such branches on one path
