"""What runs a compiled program. It needs no tracer."""
