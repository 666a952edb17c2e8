"""Layers, losses and containers, under PyTorch's names."""

import importlib as _importlib
import typing as _typing

from anygrad.nn import functional, init, modules, utils
from anygrad.nn.modules.activation import *
from anygrad.nn.modules.attention import *
from anygrad.nn.modules.container import *
from anygrad.nn.modules.conv import *
from anygrad.nn.modules.dropout import *
from anygrad.nn.modules.linear import *
from anygrad.nn.modules.loss import *
from anygrad.nn.modules.module import Module as Module
from anygrad.nn.modules.normalization import *
from anygrad.nn.modules.pooling import *
from anygrad.nn.modules.rnn import *
from anygrad.nn.modules.sparse import *
from anygrad.nn.modules.transformer import *
from anygrad.nn.modules.upsampling import *
from anygrad.nn.parameter import Parameter as Parameter

if _typing.TYPE_CHECKING:
    from anygrad.nn import parallel
else:

    def __getattr__(name: str) -> object:
        if name != "parallel":  # Imported lazily, because it loads `anygrad.distributed`.
            raise AttributeError(f"module 'anygrad.nn' has no attribute {name!r}")
        return _importlib.import_module("anygrad.nn.parallel")
