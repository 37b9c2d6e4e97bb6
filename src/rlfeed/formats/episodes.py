"""Arrays that a format declares to be one episode, or many end to end -> fragments."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rlfeed.batch import Array, Key, label
from rlfeed.errors import DataError
from rlfeed.formats.base import FRAGMENT_BYTES, Fragment, Reading
from rlfeed.formats.roles import FLAGS, find_roles, lacking_roles

Leaves = Mapping[Key, Any]
"""Each leaf is one value for the whole episode, or has a `shape` and a `dtype` and gives arrays when sliced."""
_LISTS = {
    (name,)
    for name in ("episode_starts", "episode_ends", "episode_lengths", "traj_lengths", "traj_lens", "ep_len", "ep_lens")
}


def episode_fragments(leaves: Leaves, number: int, reading: Reading) -> Iterator[Fragment]:
    """One whole episode of T actions. The observations have T rows, or T+1 with the final one."""
    try:
        steps, shifts = _align(leaves, reading)
    except DataError as error:
        reading.refuse(number, error.cause)
        return
    for start, stop in spans(leaves, range(steps)):
        columns: dict[Key, Array] = {}
        for key, shift in shifts.items():
            if shift == "constant" or shift == "flag":
                columns[key] = _constant(leaves[key], stop - start)
                if shift == "flag":
                    columns[key][: steps - 1 - start] = False
            elif shift == "both":
                rows = leaves[key][start : stop + 1]
                columns[key] = rows[:-1]
                columns["new_obs", *key[1:]] = rows[1:]
            else:
                columns[key] = leaves[key][start + (shift == "later") : stop + (shift == "later")]
        yield Fragment(columns, np.full(stop - start, number), declared=True)


def flat_fragments(leaves: Leaves, rows: range, ends: Array | None = None) -> Iterator[Fragment]:
    """Rows of equally long leaves. `ends` gives the row after each declared episode."""
    for start, stop in spans(leaves, rows):
        numbers = np.arange(start, stop)
        columns = {key: leaf[start:stop] for key, leaf in leaves.items()}
        records = numbers + 1 if ends is None else np.searchsorted(ends, numbers, "right")
        yield Fragment(columns, records, declared=ends is not None)


def per_step(leaves: Leaves, reading: Reading) -> tuple[dict[Key, Any], int]:
    """The leaves that have a row for each action, and the number of rows."""
    lists = {key: leaf for key, leaf in leaves.items() if key in _LISTS and key[0] not in reading.config.exclude}
    steps, shifts = _align({key: leaf for key, leaf in leaves.items() if key not in lists}, reading, flat=True)
    found, roles = {key: leaves[key] for key in shifts}, find_roles((str(key[0]) for key in shifts), reading.config)
    for key, leaf in lists.items():
        if np.shape(leaf)[:1] == (steps,):
            found[key] = leaf
        elif "eps_id" not in roles and np.shape(leaf) and (marks := _first_steps(key, leaf[:], steps)) is not None:
            found.setdefault(("is_first",), marks)
        elif {"eps_id", "terminateds", "truncateds", "episode_end"} & roles.keys() or not np.shape(leaf):
            _note_left_out(key, reading)  # it may be a mere statistic
        else:
            raise DataError(f"{key[0]!r} does not divide the {steps:,} steps. Mend it, or list it in `exclude`.")
    return found, steps


def _first_steps(key: Key, values: Array, steps: int) -> Array | None:
    """A mark on each episode's first step, from a list of their starts, ends or lengths. None if it doesn't fit."""
    values = values.ravel().astype(np.int64)
    if key == ("episode_starts",):
        bounds = np.append(values, steps)
    else:
        bounds = np.append(0, values if key == ("episode_ends",) else values.cumsum())
    if (bounds[0], bounds[-1]) != (0, steps) or (np.diff(bounds) < 1).any():
        return None
    marks = np.zeros(steps, bool)
    marks[bounds[:-1]] = True
    return marks


def _note_left_out(key: Key, reading: Reading) -> None:
    reading.notes.add(f"Column {label(key)!r} is left out: it does not have a row a step.")


def ending_flags(ends: Array, terminated: Array) -> dict[Key, Array]:
    """Flag columns for episodes that each either terminated or ran out of time."""
    flags = np.zeros((2, ends[-1] if len(ends) else 0), bool)
    flags[np.where(terminated, 0, 1), ends - 1] = True
    return {("terminateds",): flags[0], ("truncateds",): flags[1]}


def spans(leaves: Leaves, rows: range) -> Iterator[tuple[int, int]]:
    row_bytes = sum(math.prod(v.shape[1:]) * v.dtype.itemsize for v in leaves.values() if hasattr(v, "shape"))
    step = max(1, FRAGMENT_BYTES // max(1, row_bytes))
    return ((start, min(start + step, rows.stop)) for start in rows[::step])


def _align(leaves: Leaves, reading: Reading, flat: bool = False) -> tuple[int, dict[Key, str]]:
    """The number of steps, and how each leaf's rows line up with them."""
    names = [str(key[0]) for key in leaves]
    roles = {name: role for role, source in find_roles(names, reading.config).items() for name in source.names}
    if lacking := [role for role in ("obs", "actions") if role not in roles.values()]:
        raise DataError(lacking_roles(names, lacking))
    lengths = {key: (getattr(leaf, "shape", None) or [None])[0] for key, leaf in leaves.items()}
    counter = next(key for key in leaves if roles.get(str(key[0])) == "actions")
    steps, shifts = lengths[counter], {}
    if steps is None:
        hint = ". A tuple stands for a tuple space: give steps as a list." if isinstance(counter[-1], int) else ""
        raise DataError(f"{label(counter)!r} is a single value, not a row a step{hint}")
    for key, length in lengths.items():
        role = roles.get(str(key[0]))
        role = None if role in ("first", "last") else role
        if key[0] in reading.config.exclude:
            continue
        if length == steps:
            shifts[key] = "same"
        elif length is None and not flat and role not in ("obs", "new_obs", "rewards"):
            shifts[key] = "flag" if role in FLAGS else "constant"
        elif length == steps + 1 and not flat and role in ("obs", None):
            # The first info comes from the reset. Each later one is what a step returned.
            wants_final = role == "obs" and "new_obs" not in roles.values()
            shifts[key] = "both" if wants_final else "later" if key[0] == "infos" else "same"
        elif role is None:
            _note_left_out(key, reading)
        else:
            raise DataError(f"{label(counter)!r} has {steps} rows but {label(key)!r} has {length or 'none'}")
    return steps, shifts


def _constant(value: Any, rows: int) -> Array:
    value = value[()] if hasattr(value, "shape") else value
    return np.full(rows, value, object if isinstance(value, str | bytes | dict) else None)
