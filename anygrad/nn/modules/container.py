"""Sequence and dict containers of modules and parameters."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self, overload

import numpy as np

from anygrad.core.tensor import Tensor
from anygrad.nn.interop import reject_torch_object
from anygrad.nn.modules.module import Module
from anygrad.nn.parameter import Parameter
from anygrad.ops.convert import convert_operand

__all__ = ["ModuleList", "Sequential", "ModuleDict", "ParameterList", "ParameterDict"]


class _Container(Module):
    _item_type: ClassVar[type] = Module
    # Tuples are immutable, so a compiled function guards them by identity alone.
    _items: tuple[Any, ...] = ()
    _names: tuple[str, ...] = ()

    def _validate_item(self, item: Any) -> Any:
        if not isinstance(item, Module):
            raise TypeError(
                f"{type(self).__name__} items must be Module instances, got {item!r}; instantiate "
                "a class, as in nn.ReLU(), and unpack a list with *"
            )
        return item

    def _set_items(self, named_items: Iterable[tuple[str | None, Any]]) -> Self:
        """Replace the items. An unnamed item is named by its index, or the next unused integer."""
        pairs = list(named_items)
        items: dict[str, Any] = {}
        used_names = {name for name, _ in pairs}
        for index, (name, item) in enumerate(pairs):
            if name is None:
                name = next(n for n in map(str, itertools.count(index)) if n not in used_names)
                used_names.add(name)
            reject_torch_object(name, item)
            items[name] = self._validate_item(item)
            self._check_member(name, items[name], self._item_type)
        self._names, self._items = tuple(items), tuple(items.values())
        return self

    def _get_named_items(self) -> list[tuple[str, Any]]:
        return list(zip(self._names, self._items, strict=True))

    def _get_attributes(self) -> Iterable[tuple[str, Any]]:
        yield from self._get_named_items()
        yield from ((name, value) for name, value in vars(self).items() if name != "_items")

    def __len__(self) -> int:
        return len(self._items)

    def __getattr__(self, name: str) -> Any:
        if name not in self._names:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return self._items[self._names.index(name)]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._names or isinstance(value, self._item_type):
            self._set_items([*self._get_named_items(), (name, value)])
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name in self._names:
            self._set_items(pair for pair in self._get_named_items() if pair[0] != name)
        else:
            super().__delattr__(name)


class _ParameterContainer(_Container):
    _item_type = Parameter

    def _validate_item(self, item: Any) -> Parameter:
        if not isinstance(item, Tensor):
            raise TypeError(
                f"{type(self).__name__} items must be tensors, got {type(item).__name__}"
            )
        return item if isinstance(item, Parameter) else Parameter(item)

    def extra_repr(self) -> str:
        """Return the name and shape of each parameter, for `repr`."""
        return ", ".join(f"{name}: {list(item.shape)}" for name, item in self._get_named_items())


class _SequenceContainer(_Container):
    def _make_from_items(self, pairs: Iterable[tuple[str | None, Any]]) -> Any:
        """Return a container of the base class, because a subclass's `__init__` may differ."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Any:
        return (
            self._make_from_items(self._get_named_items()[index])
            if isinstance(index, slice)
            else self._items[index]
        )

    def __setitem__(self, index: int, item: Any) -> None:
        setattr(self, self._names[index], item)

    def __delitem__(self, index: int | slice) -> None:
        items = list(self._items)
        del items[index]
        self._set_items((None, item) for item in items)

    def __add__(self, items: Iterable[Any]) -> Self:
        return self._make_from_items((None, item) for item in (*self, *items))

    def __iadd__(self, items: Iterable[Any]) -> Self:
        return self.extend(items)

    def append(self, module: Any) -> Self:
        """Add an item at the end.

        Args:
            module: The item to add.

        Returns:
            This container.
        """
        return self.extend([module])

    def extend(self, modules: Iterable[Any]) -> Self:
        """Add items at the end.

        Args:
            modules: The items to add.

        Returns:
            This container.
        """
        return self._set_items([*self._get_named_items(), *((None, item) for item in modules)])

    def insert(self, index: int, module: Any) -> Self:
        """Insert an item, and renumber the items that have numeric names.

        Args:
            index: The index to insert before.
            module: The item to add.

        Returns:
            This container.
        """
        pairs = [(None if name.isdigit() else name, item) for name, item in self._get_named_items()]
        pairs.insert(index, (None, module))
        return self._set_items(pairs)

    def pop(self, index: int) -> Any:
        """Remove an item, and renumber the remaining items.

        Args:
            index: The index of the item.

        Returns:
            The removed item.

        Raises:
            IndexError: If `index` is out of range.
        """
        item = self[index]
        del self[index]
        return item


class _DictContainer(_Container):
    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __getitem__(self, key: str) -> Any:
        if key not in self._names:
            raise KeyError(key)
        return self._items[self._names.index(key)]

    def __setitem__(self, key: str, item: Any) -> None:
        self.update([(key, item)])

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def keys(self) -> Iterable[str]:
        """Return the names of the items."""
        return dict(self._get_named_items()).keys()

    def values(self) -> Iterable[Any]:
        """Return the items."""
        return self._items

    def items(self) -> Iterable[tuple[str, Any]]:
        """Return the `(name, item)` pairs."""
        return self._get_named_items()

    def get(self, key: str, default: Any = None) -> Any:
        """Look up an item by name.

        Args:
            key: The name of the item.
            default: The result if `key` is absent.

        Returns:
            The item, or `default`.
        """
        return self[key] if key in self._names else default

    def update(self, items: Any) -> None:
        """Add or replace items.

        Args:
            items: A mapping, or an iterable of `(name, item)` pairs.

        Raises:
            KeyError: If a name is invalid.
            TypeError: If an item has the wrong type.
        """
        new_items = dict(items)
        if None in new_items:
            raise KeyError(f"{type(self).__name__} keys must be strings, got None")
        self._set_items([*self._get_named_items(), *new_items.items()])

    def pop(self, key: str) -> Any:
        """Remove an item by name.

        Args:
            key: The name of the item.

        Returns:
            The removed item.

        Raises:
            KeyError: If `key` is absent.
        """
        item = self[key]
        delattr(self, key)
        return item

    def clear(self) -> None:
        """Remove all items."""
        self._set_items(())


class ModuleDict(_DictContainer):
    """An ordered dict of submodules.

    Args:
        modules: A mapping, or an iterable of `(name, module)` pairs.
    """

    def __init__(self, modules: Any = None) -> None:
        self.update(() if modules is None else modules)


class ParameterDict(_ParameterContainer, _DictContainer):
    """An ordered dict of parameters. Other tensors are wrapped in `Parameter`.

    Args:
        parameters: A mapping, or an iterable of `(name, tensor)` pairs.
    """

    def __init__(self, parameters: Any = None) -> None:
        self.update(() if parameters is None else parameters)

    def update(self, items: Any) -> None:
        """Add or replace items. As in PyTorch, the items of a `dict` are sorted by key first.

        Args:
            items: A mapping, or an iterable of `(name, tensor)` pairs.
        """
        super().update({key: items[key] for key in sorted(items)} if type(items) is dict else items)


class ParameterList(_ParameterContainer, _SequenceContainer):
    """A list of parameters. Other tensors are wrapped in `Parameter`.

    Args:
        values: The initial items.
    """

    def __init__(self, values: Iterable[Tensor] | None = None) -> None:
        self.extend(() if values is None else values)

    def _make_from_items(self, pairs: Iterable[tuple[str | None, Any]]) -> ParameterList:
        return ParameterList(item for _, item in pairs)


class ModuleList(_SequenceContainer):
    """A list of submodules.

    Args:
        modules: The initial items.
    """

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(() if modules is None else modules)

    def _make_from_items(self, pairs: Iterable[tuple[str | None, Any]]) -> ModuleList:
        return ModuleList(item for _, item in pairs)


class Sequential(_SequenceContainer):
    """A list of modules, each of which is called on the output of the previous one.

    Args:
        *modules: The modules, or one mapping from names to modules.
    """

    def __init__(self, *modules: Any) -> None:
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            self._set_items(modules[0].items())
        else:
            self.extend(modules)

    def _make_from_items(self, pairs: Iterable[tuple[str | None, Any]]) -> Sequential:
        return Sequential()._set_items(pairs)

    def forward(self, input: Any) -> Tensor:
        """Call the modules in order.

        Args:
            input: The input of the first module.

        Returns:
            The output of the last module.
        """
        if isinstance(input, np.ndarray):
            # Convert here: the first layer may have no parameter to supply a dtype and a device.
            input = convert_operand(input, next(self.parameters(), None))
        for module in self._items:
            input = module(input)
        return input
