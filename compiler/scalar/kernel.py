from kcompile.kernels.kernel import _Kernel

__all__ = ["_Kernel"]
