"""The CPU backend: NumPy for eager ops, and llvmlite-generated code for compiled functions."""

from anygrad_numpy.backend import NumpyBackend
