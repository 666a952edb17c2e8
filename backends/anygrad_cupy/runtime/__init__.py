"""Execution of a launch plan: memory, NVRTC, cuBLAS, graph capture and device errors."""
