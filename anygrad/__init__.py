"""Deep learning with PyTorch's names, written once on the array API."""

import importlib as _importlib
import os as _os
import typing as _typing
from math import e as e, inf as inf, nan as nan, pi as pi

from anygrad import (
    amp,
    autograd,
    cuda,
    distributions,
    linalg,
    nn,
    optim,
    sparse,
    special,
    utils,
)
from anygrad.amp.autocast_mode import (
    autocast as autocast,
    get_autocast_dtype as get_autocast_dtype,
    is_autocast_enabled as is_autocast_enabled,
)
from anygrad.amp.grad_scaler import GradScaler as GradScaler
from anygrad.array_api import from_dlpack as from_dlpack
from anygrad.autograd import is_anomaly_enabled as is_anomaly_enabled
from anygrad.backend import (
    available_backends as available_backends,
    get_backend as get_backend,
    set_backend as set_backend,
    use_backend as use_backend,
)
from anygrad.backend.base import OutOfMemoryError as OutOfMemoryError
from anygrad.backend.devices import Device as _Device
from anygrad.backend.dtypes import (
    DType as _DType,
    bfloat16 as bfloat16,
    bool as bool,
    float16 as float16,
    float32 as float32,
    float64 as float64,
    int8 as int8,
    int16 as int16,
    int32 as int32,
    int64 as int64,
    promote_types as promote_types,
    uint8 as uint8,
)
from anygrad.compiler import compile as compile
from anygrad.core.grad_mode import (
    enable_grad as enable_grad,
    is_grad_enabled as is_grad_enabled,
    no_grad as no_grad,
    set_grad_enabled as set_grad_enabled,
)
from anygrad.core.tensor import Size as Size, Tensor as Tensor
from anygrad.nn.top_level import *
from anygrad.ops import *

if _typing.TYPE_CHECKING:
    from anygrad import (
        datasets,
        distributed,
        func,
        models,
        regularization,
        serialization,
        training,
        tuning,
    )
    from anygrad.func import vmap as vmap
    from anygrad.serialization import load as load, save as save
    from anygrad.training import (
        History as History,
        evaluate as evaluate,
        fit as fit,
        predict as predict,
    )
    from anygrad.tuning import (
        bias_variance as bias_variance,
        diagnose as diagnose,
        learning_curve as learning_curve,
        sweep as sweep,
    )

device = _Device
dtype = _DType
half, float, double = float16, float32, float64
short, int, long = int16, int32, int64
newaxis = None

__version__ = "0.1.0"

if not _typing.TYPE_CHECKING:
    # Importing these lazily makes `import anygrad` a third faster.
    _LAZY_EXPORTS = {
        "datasets": (),
        "distributed": (),
        "func": ("vmap",),
        "models": (),
        "regularization": (),
        "serialization": ("load", "save"),
        "training": ("History", "evaluate", "fit", "predict"),
        "tuning": ("bias_variance", "diagnose", "learning_curve", "sweep"),
    }
    _SUBMODULE_BY_NAME = {
        name: submodule
        for submodule, names in _LAZY_EXPORTS.items()
        for name in (submodule, *names)
    }
    __all__ = [name for name in (*globals(), *_SUBMODULE_BY_NAME) if not name.startswith("_")]

    def __getattr__(name: str) -> object:
        if name not in _SUBMODULE_BY_NAME:
            raise AttributeError(f"module 'anygrad' has no attribute {name!r}")
        submodule = _importlib.import_module(f"anygrad.{_SUBMODULE_BY_NAME[name]}")
        return globals().setdefault(
            name, submodule if name in _LAZY_EXPORTS else getattr(submodule, name)
        )

    def __dir__() -> list[str]:
        return sorted({*globals(), *_SUBMODULE_BY_NAME})

    # Under MPICH's launcher, even an early failure must abort the job.
    if "PMI_SIZE" in _os.environ:
        __getattr__("distributed")
