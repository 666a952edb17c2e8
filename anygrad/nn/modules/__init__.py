"""The layers, at PyTorch's import paths."""

from anygrad.nn.modules import batchnorm, instancenorm, utils
from anygrad.nn.modules.module import Module as Module
