"""The Python around the tensors: what it reads, what it changes, and its control flow."""
