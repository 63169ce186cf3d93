"""A PTX interpreter with a sanitizer, so that GPU code runs, and is checked, on any machine.

All threads that stand at the same instruction execute it together, as one NumPy operation. `parser` reads the text,
`flow` cuts a kernel into ordered basic blocks, `instructions` turns each instruction into a closure, and `machine`
runs them. Memory is that of the CPU tensors passed in: `memory` checks every access and `races` every pair of them.
"""
