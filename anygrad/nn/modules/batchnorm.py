"""PyTorch's import path for `_BatchNorm` and its subclasses."""

from anygrad.nn.modules.normalization import *  # noqa: F403
from anygrad.nn.modules.normalization import _BatchNorm as _BatchNorm
