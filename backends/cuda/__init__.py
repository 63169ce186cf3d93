"""NVIDIA GPUs: nests become PTX, which runs through CuPy on a device, or in a simulator on the CPU."""
