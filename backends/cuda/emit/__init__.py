"""Scheduled nests as LLVM IR for NVPTX."""
