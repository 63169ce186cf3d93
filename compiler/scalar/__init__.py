"""Stored pickles name the classes of scalar code as parts of this package. They live in `kcompile.kernels`."""
