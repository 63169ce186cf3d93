"""A compiler for Python functions over torch tensors."""
