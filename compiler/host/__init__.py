"""The part of the backend contract that describes a launch. It is public as `kcompile.backend.Kernel`."""
