"""Device identifiers."""

from __future__ import annotations


class Device:
    """A device such as `"cpu"`, `"cuda"` or `"cuda:1"`.

    Args:
        type: A device type, optionally followed by `:index`, or another device.
        index: The device index, if `type` has none.

    Raises:
        ValueError: If the index in `type` is not a number, or `index` is also given.
    """

    def __init__(self, type: str | Device, index: int | None = None) -> None:
        self.type, _, index_text = str(type).partition(":")
        if index_text and (index is not None or not index_text.isdecimal()):
            raise ValueError(
                f"invalid device {type!r} with index={index}; use 'cpu', 'cuda' or 'cuda:1', and "
                "give the index at most once"
            )
        self.index = int(index_text) if index_text else index

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device | str) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        index = "" if self.index is None else f", index={self.index}"
        return f"device(type={self.type!r}{index})"
