"""The fused kernel for CPUs, in Numba."""
