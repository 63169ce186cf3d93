from kcompile.kernels.elementwise import _Elementwise

__all__ = ["_Elementwise"]
