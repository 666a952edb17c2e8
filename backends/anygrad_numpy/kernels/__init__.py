"""CPU kernels for composite ops, shared by eager mode and compiled graphs.

Their extents are run-time arguments, so one compilation serves every shape. The module named
after the first word of an op's name implements it, as `plans.KernelFamily` describes.
"""
