"""SIMD vectors and array types for Numba kernels, independent of the update rule."""
