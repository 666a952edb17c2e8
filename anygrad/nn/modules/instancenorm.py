"""PyTorch's import path for `_InstanceNorm` and its subclasses."""

from anygrad.nn.modules.normalization import *  # noqa: F403
from anygrad.nn.modules.normalization import _InstanceNorm as _InstanceNorm
