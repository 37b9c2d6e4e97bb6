"""The batch type, and the two views of nested columns: a tree, and leaves by key."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import repeat
from operator import itemgetter
from typing import Any, TypeVar

import numpy.typing as npt

Array = npt.NDArray[Any]
Key = tuple[str | int, ...]
"""The way to a leaf: the column's name, then dict keys (str) and tuple positions (int)."""
T = TypeVar("T")


class Batch(dict[str, Any]):
    """Column name -> NumPy array, or a dict or tuple of arrays for a nested space.

    As with RLlib's SampleBatch, `len(batch)` is the number of rows.
    """

    __slots__ = ()

    def __len__(self) -> int:
        leaf: Any = self
        while isinstance(leaf, dict | tuple):
            leaf = next(iter(leaf.values() if isinstance(leaf, dict) else leaf), ())
            if isinstance(leaf, tuple) and not leaf:
                return 0
        return len(leaf)

    @property
    def count(self) -> int:
        return len(self)

    def __repr__(self) -> str:
        shapes = (f"{label(k)}: {v.dtype}{list(v.shape[1:])}" for k, v in flatten(self).items())
        return f"Batch({len(self)} rows; {', '.join(shapes)})"


def flatten(tree: Any, prefix: Key = ()) -> dict[Key, Any]:
    if isinstance(tree, Mapping):
        children: Any = ((str(name), child) for name, child in tree.items())
    elif type(tree) is tuple:
        children = enumerate(tree)
    else:
        return {prefix: tree}
    leaves: dict[Key, Any] = {}
    for name, child in children:
        leaves.update(flatten(child, (*prefix, name)))
    return leaves


def nest(leaves: Mapping[Key, Any]) -> Any:
    """The inverse of `flatten`."""
    if () in leaves:
        return leaves[()]
    groups: dict[str | int, dict[Key, Any]] = {}
    for key, leaf in leaves.items():
        groups.setdefault(key[0], {})[key[1:]] = leaf
    if groups and all(isinstance(name, int) for name in groups):
        return tuple(nest(groups[name]) for name in sorted(groups))
    return {name: nest(group) for name, group in groups.items()}


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply `function` to the matching leaves of trees of one structure."""
    if isinstance(tree, dict):
        return {k: map_leaves(function, v, *[o[k] for o in others] if others else ()) for k, v in tree.items()}
    if isinstance(tree, tuple):
        return tuple(map_leaves(function, *children) for children in zip(tree, *others, strict=True))
    return function(tree, *others)


def slice_rows(tree: Any, rows: slice) -> Any:
    return map_leaves(itemgetter(rows), tree)


def split_rows(tree: Any, bounds: Sequence[int]) -> Iterator[Any]:
    """The rows between each two `bounds`, as views."""
    slices = list(map(slice, bounds, bounds[1:]))
    return unbatch(type(tree)(map_leaves(lambda leaf: map(leaf.__getitem__, slices), tree)))


def unbatch(tree: Any) -> Iterator[Any]:
    """Each row of nested columns, nested likewise, with no Python step for each."""
    if isinstance(tree, dict):
        return map(type(tree), map(zip, repeat(list(tree)), unbatch(tuple(tree.values()))))
    return zip(*map(unbatch, tree), strict=False) if isinstance(tree, tuple) else iter(tree)


def column(leaves: Mapping[Key, T], name: str) -> dict[Key, T]:
    """The leaves of one column, keyed by what follows its name."""
    return {key[1:]: leaf for key, leaf in leaves.items() if key[0] == name}


def named(name: str, leaves: Mapping[Key, T]) -> dict[Key, T]:
    """The inverse of `column`."""
    return {(name, *key): leaf for key, leaf in leaves.items()}


def label(key: Key) -> str:
    return "/".join(map(str, key))
