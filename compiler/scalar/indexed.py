from kcompile.kernels.indexed import _Indexed

__all__ = ["_Indexed"]
