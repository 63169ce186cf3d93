"""The IR: the tensor, scatter, loops and host dialects. Not yet public."""
