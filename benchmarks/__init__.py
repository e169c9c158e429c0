"""Benchmarks of fhjax against Numba, rlax and hand-written CUDA. See docs/speed.md."""
