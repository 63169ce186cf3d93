"""LLVM IR as text, for every backend: functions and control flow, scalar primitives, size expressions and maths."""
