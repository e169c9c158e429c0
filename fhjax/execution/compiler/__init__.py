"""A compiler from a jaxpr to one CUDA kernel, in which a group of threads evaluates the jaxpr.

The stages are `flatten`, `generate`, `kernel` (memory, barriers and source), `cuda` and `launch`.
"""
