"""Scheduled kernels as LLVM IR for a CPU: the parts that the shared emitter is built from."""
