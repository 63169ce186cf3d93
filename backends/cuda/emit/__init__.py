"""Scheduled kernels as LLVM IR for NVPTX: the parts that the shared emitter is built from."""
