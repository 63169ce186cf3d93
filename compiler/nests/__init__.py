"""Nests as Python values: the form in which passes build, fuse and schedule `loops.nest` ops.

`scalars` has the expression graph and its constructors, `nest` the nest around it, `rewriting` substitution, and
`reader` and `writer` the way from and to the IR.
"""
