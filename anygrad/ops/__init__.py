"""Tensor functions. Each module holds one op family, with forward functions and VJP rules."""

import types as _types
import typing as _typing

from anygrad.ops import methods
from anygrad.ops.arithmetic import *
from anygrad.ops.binary_ops import *
from anygrad.ops.blas import *
from anygrad.ops.config import *
from anygrad.ops.contraction import *
from anygrad.ops.convert import clone as clone, result_type as result_type
from anygrad.ops.creation import *
from anygrad.ops.diagonals import *
from anygrad.ops.distances import *
from anygrad.ops.elementwise import *
from anygrad.ops.indexing import *
from anygrad.ops.linalg import *
from anygrad.ops.logic import *
from anygrad.ops.manipulation import *
from anygrad.ops.random import *
from anygrad.ops.reductions import *
from anygrad.ops.scans import *
from anygrad.ops.scatter_ops import *
from anygrad.ops.shape import *
from anygrad.ops.sorting import *
from anygrad.ops.sparse import *
from anygrad.ops.special import *
from anygrad.ops.statistics import *
from anygrad.ops.type_info import *
from anygrad.ops.unique_ops import *

if not _typing.TYPE_CHECKING:  # Exclude the submodules from a star import.
    __all__ = [
        name
        for name, value in list(globals().items())
        if not name.startswith("_") and not isinstance(value, _types.ModuleType)
    ]
