"""Records torch ops on fake tensors as a graph, differentiates it, and imports it into the IR."""
