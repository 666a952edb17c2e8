"""cuDNN convolution and half-precision attention, in eager mode and in CUDA graphs.

`calls` has no dependency on cuDNN. `plans` requires the library, but builds plans without a GPU.
"""
