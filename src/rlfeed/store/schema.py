"""The columns that a set of segments serves together."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rlfeed.batch import Array, Key, label
from rlfeed.dtypes import least_type, nullable, widest
from rlfeed.errors import DataError
from rlfeed.store.manifest import Layout, Leaf

CLOCK = "source_t"
"""The stored column that keeps the source's own step counter or timestamp."""
SUCCESSOR_MASK = "has_new_obs"
"""Where whole episodes are served and a last step has no successor, this column is false for it."""
_UNIFORM = ("obs", "actions", "rewards")


class Spec(NamedTuple):
    """The type of a column and the shape of one step's value."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape) or ''}"


def layout_of(policy: str, columns: Mapping[Key, Array], successors: Mapping[Key, Array]) -> Layout:
    leaves = []
    for key, values in columns.items():
        least = least_type(values)
        if key in successors and values.dtype.kind in "iu":
            least = np.promote_types(least, least_type(successors[key]))
        leaves.append(Leaf(key=key, dtype=values.dtype.name, shape=values.shape[1:], least=least.name))
    return Layout(policy=policy, leaves=tuple(leaves))


def disagreement(first: Layout, second: Layout) -> tuple[str, str, str] | None:
    """A column that can't be served from both, with what it is in each."""
    ours, theirs = _by_column(first), _by_column(second)
    for name in ours | theirs:
        a, b = ours.get(name, {}), theirs.get(name, {})
        must_match = name in _UNIFORM or (a and b and ((name,) in a) != ((name,) in b))
        if must_match and a.keys() != b.keys():
            return name, _describe_parts(a), _describe_parts(b)
        for key in a.keys() & b.keys():
            kinds = {np.dtype(a[key].dtype).kind, np.dtype(b[key].dtype).kind}
            if a[key].shape != b[key].shape or (len(kinds) > 1 and not kinds <= set("biuf")):
                return label(key), _describe(a[key]), _describe(b[key])
    return None


def merge(layouts: Iterable[Layout]) -> dict[Key, Spec]:
    """Each leaf in the widest of its types. One that some layouts lack gets a type that can mark a gap."""
    distinct = list(dict.fromkeys(layouts))
    found: dict[Key, list[Leaf]] = {}
    for layout in distinct:
        if differing := disagreement(distinct[0], layout):
            raise DataError(
                f"Policies {distinct[0].policy!r} and {layout.policy!r} differ in {differing[0]!r} "
                f"({differing[1]} against {differing[2]}). Choose one with `policy=`."
            )
        for leaf in layout.leaves:
            found.setdefault(leaf.key, []).append(leaf)
    specs = {}
    for key, leaves in found.items():
        if len({leaf.shape for leaf in leaves}) > 1:
            raise DataError(f"Column {label(key)!r} has several shapes. Choose one policy with `policy=`.")
        least = [np.dtype(leaf.least) for leaf in leaves]
        dtype = widest([np.dtype(leaf.dtype) for leaf in leaves], least)
        if len(leaves) < len(distinct):
            dtype = nullable(key, dtype, max(least, key=lambda own: (own.itemsize, own.kind != "f")))
        specs[key] = Spec(dtype, leaves[0].shape)
    return specs


def _by_column(layout: Layout) -> dict[str, dict[Key, Leaf]]:
    columns: dict[str, dict[Key, Leaf]] = {}
    for leaf in layout.leaves:
        columns.setdefault(str(leaf.key[0]), {})[leaf.key] = leaf
    return columns


def _describe(leaf: Leaf) -> str:
    return f"{'text or objects' if leaf.dtype == 'object' else leaf.dtype} of shape {leaf.shape}"


def _describe_parts(leaves: dict[Key, Leaf]) -> str:
    if len(leaves) == 1 and len(next(iter(leaves))) == 1:
        return _describe(next(iter(leaves.values())))
    return f"made of {', '.join(label(key[1:]) for key in leaves)}" if leaves else "missing"
