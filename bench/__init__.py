"""The benchmarks. Each of these is a command, with `--help`.

run.py         training speed and memory against PyTorch and JAX, on listed or random models
interfaces.py  inference, `fit`, the loader, `vmap`, save and load against PyTorch
scaling.py     ten times the batch, the depth and the sequence length
footprint.py   import time, and memory over many steps
"""
