"""The base class of the built-in layers."""

from __future__ import annotations

from anygrad.nn.modules.module import Module


class Layer(Module):
    """A module whose `repr` lists its public options, except those that are False or None."""

    def extra_repr(self) -> str:
        """Return the options that are not False or None, for `repr`."""
        return ", ".join(
            f"{name}={value!r}"
            for name, value in vars(self).items()
            if isinstance(value, int | float | str | tuple | list)
            and value is not False
            and name != "training"
            and not name.startswith("_")
        )
