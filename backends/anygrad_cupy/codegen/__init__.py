"""Translates a scheduled graph into CUDA C++ kernels, library calls and their launch order.

This package produces only data and source text, and needs no GPU. `anygrad_cupy.runtime` executes
its output.
"""
