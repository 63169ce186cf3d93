"""From a Python call to IR: capture, guards, gradients and the import of ATen ops."""
