"""Detection of PyTorch objects, without importing PyTorch."""

from __future__ import annotations

from functools import lru_cache

_CONVERSION_ADVICE = {
    "torch.nn.modules.module.Module": "build it with anygrad.nn, and copy its weights with "
    "load_state_dict",
    "torch.nn.parameter.Parameter": "convert it with anygrad.nn.Parameter(value.detach().cpu())",
    "torch.Tensor": "convert it with anygrad.tensor(value.detach().cpu())",
}


@lru_cache(maxsize=256)
def _get_conversion_advice(cls: type) -> str | None:
    names = (f"{base.__module__}.{base.__name__}" for base in cls.__mro__)
    return next((_CONVERSION_ADVICE[name] for name in names if name in _CONVERSION_ADVICE), None)


def reject_torch_object(name: str, value: object) -> None:
    """Raise `TypeError` if `value`, the member `name`, is a PyTorch module or tensor."""
    cls: type = type(value)
    if (advice := _get_conversion_advice(cls)) is not None:
        raise TypeError(
            f"{name!r} is a PyTorch {cls.__name__}, which parameters(), state_dict(), "
            f"eval() and to() of an anygrad Module would skip; {advice}"
        )
