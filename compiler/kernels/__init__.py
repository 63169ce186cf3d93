"""Three ways to write a kernel in terms of scalars: `elementwise`, `indexed` and `kernel`.

All three go through one interpreter (`expressions`, `statements`), which runs Python's syntax tree over the nodes
that nests are made of. The first two give a `formulas.Formula`, which has derivatives; the third gives launches.
"""
