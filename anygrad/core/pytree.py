"""Pytrees: the nested tuples, lists and dicts that transforms, tracers and `fit` traverse."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any


def tree_leaves(tree: Any) -> list[Any]:
    if not isinstance(tree, dict | tuple | list):
        return [tree]
    children = tree.values() if isinstance(tree, dict) else tree
    return [leaf for child in children for leaf in tree_leaves(child)]


def tree_unflatten(tree: Any, new_leaves: Iterable[Any]) -> Any:
    """Return a tree with the structure of `tree` and the leaves `new_leaves`."""
    leaf_iterator = iter(new_leaves)
    return tree_map(lambda _: next(leaf_iterator), tree)


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        result = tree.copy()
        for key, item in tree.items():
            result[key] = tree_map(function, item)
        return result
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))([tree_map(function, item) for item in tree])
    return function(tree)


def map_arguments(arg: Any, converters: Mapping[type, Callable[[Any], Any]]) -> Any:
    """Convert each leaf of an array call's arguments whose exact type is in `converters`.

    Lists become tuples. Unlike in `tree_map`, a dict or a named tuple, such as `Bounds`, is a leaf.
    """
    if type(arg) in (tuple, list):
        return tuple([map_arguments(item, converters) for item in arg])
    convert = converters.get(type(arg))
    return arg if convert is None else convert(arg)


def broadcast_prefix(tree: Any, other: Any, name: str, *, allow_prefix: bool = False) -> list[Any]:
    """Return the entry of `other` that corresponds to each leaf of `tree`.

    If `allow_prefix`, one leaf of `other` may cover a subtree. `name` identifies `other` in errors.
    """
    container_types = (dict, tuple | list)
    if not any(isinstance(other, cls) for cls in container_types):
        if allow_prefix or not any(isinstance(tree, cls) for cls in container_types):
            return [other] * len(tree_leaves(tree))
    elif any(isinstance(tree, cls) and isinstance(other, cls) for cls in container_types):
        keys = tree.keys() if isinstance(tree, dict) else range(len(tree))
        if keys == (other.keys() if isinstance(other, dict) else range(len(other))):
            return [
                x
                for k in keys
                for x in broadcast_prefix(tree[k], other[k], name, allow_prefix=allow_prefix)
            ]
    expected, actual = (tree_map(lambda _: "*", x) for x in (tree, other))
    raise ValueError(f"{name} must have the structure {expected}, got {actual}")
