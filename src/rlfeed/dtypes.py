"""How values of different types meet: the rules are the same within a file and across segments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from rlfeed.batch import Array, Key, label
from rlfeed.errors import DataError

_FLOAT32_EXACT, _FLOAT64_EXACT = 2**24, 2**53


def narrowed(values: Array) -> Array:
    """Floats from text become float32 if that changes no value."""
    if values.dtype != np.float64:
        return values
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float32)
    same = narrow == values
    return narrow if same.all() or np.isnan(values[~same]).all() else values


def least_type(values: Array) -> np.dtype[Any]:
    """For integers, a type that stands for their sign and for the floats that hold them exactly."""
    if values.dtype.kind not in "iu" or values.dtype.itemsize < 4 or not values.size:
        return values.dtype
    low, high = int(values.min()), int(values.max())
    if low >= -_FLOAT32_EXACT and high <= _FLOAT32_EXACT:
        return np.dtype(np.uint16 if low >= 0 else np.int16)  # what NumPy promotes to float32
    if low >= -_FLOAT64_EXACT and high <= _FLOAT64_EXACT:
        return np.dtype(np.uint32 if low >= 0 else np.int32)  # and to float64
    return np.dtype(np.uint64) if low >= 0 else values.dtype


def widest(types: Sequence[np.dtype[Any]], least: Sequence[np.dtype[Any]]) -> np.dtype[Any]:
    """The type that serves values of all these `types`, given each one's `least_type`."""
    kinds = {dtype.kind for dtype in types}
    if len(kinds) > 1 and not kinds <= set("biuf"):
        raise DataError(f"holds values of types that don't mix: {', '.join(sorted(set(map(str, types))))}")
    plain = np.result_type(*types)
    if plain.kind != "f":
        return plain
    if "f" not in kinds:  # int64 with uint64
        return np.dtype(np.uint64) if all(dtype.kind != "i" for dtype in least) else plain
    return np.result_type(*least, *([np.float32] if kinds & set("iu") else []))


def joint_type(parts: Sequence[Array]) -> np.dtype[Any]:
    types = [part.dtype for part in parts]
    return types[0] if len(set(types)) == 1 else widest(types, list(map(least_type, parts)))


def concatenate(parts: Sequence[Array]) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, dtype=joint_type(parts), casting="unsafe")


def nullable(key: Key, dtype: np.dtype[Any], least: np.dtype[Any]) -> np.dtype[Any]:
    """A type for these values that also has a mark for a missing one."""
    if least.kind in "iu" and least.itemsize == 8:
        raise DataError(
            f"column {label(key)!r} has gaps, and integers too large for a float to hold beside NaN. "
            f"Set `dtypes: {{{key[0]}: object}}` to keep them exact, or `float64` to round them."
        )
    return widest([dtype, np.dtype(np.float32)], [least, np.dtype(np.float32)]) if dtype.kind in "biu" else dtype


def overflows(values: Array, cast: Array) -> Array:
    """Where a cast did more than round."""
    if cast.dtype.kind == "f":
        return np.asarray(np.isinf(cast) & np.isfinite(values))
    if cast.dtype.kind not in "iu":
        return ~np.isfinite(values)
    return np.asarray(cast != (np.trunc(values) if values.dtype.kind == "f" else values))


def blanks(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Missing values: NaN, NaT or None where the type has such, else zero."""
    return np.full(shape, {"f": np.nan, "M": "NaT", "m": "NaT", "O": None}.get(dtype.kind, 0), dtype)
