"""Finds the runs in a stretch of rows: those steps that surely follow each other in one episode.

Anything in doubt ends a run. `stitch` then decides with all the files in sight, so the result does not
depend on where the stretches were cut.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import xxhash

from rlfeed import arrow
from rlfeed.batch import Array, Key, label
from rlfeed.ingest.rows import Rows
from rlfeed.store.index import CLOSING, DECLARED, ENDS, STARTS, TEXT_ID, Runs, changes, codes
from rlfeed.store.segments import Piece

CHECKSUM_WEIGHTS = {"obs": 1, "actions": 3, "rewards": 7}
_ODD = np.uint64(0x9E3779B97F4A7C15)
_HASHED_AT_ONCE = 2**14
"""Numbers. So few stay in the processor's cache through all the passes."""


@dataclass
class Origins:
    """Where each row came from. No run crosses a change of `barriers`."""

    sources: Array
    records: Array
    positions: Array
    barriers: Array


def make_piece(rows: Rows, origins: Origins, keep: Array | None, policy: str) -> Piece:
    """`keep` lists the rows to keep, if not all."""
    order = _grouped_order(rows, origins, keep)
    if order is not None:
        rows, origins = _take(rows, order), Origins(*(values[order] for values in vars(origins).values()))
    first = np.flatnonzero(_run_starts(rows, origins))
    lengths = np.diff(first, append=len(rows.flags))
    last = first + lengths - 1
    stored = rows.has_successor[last]
    successors = {key: leaf[last[stored]] for key, leaf in rows.successors.items()}
    final_obs = np.zeros(len(first), np.uint64)
    if successors:
        final_obs[stored] = hash_rows(successors)
    is_closing = rows.flags[first] & CLOSING != 0
    is_text = rows.ids is not None and rows.ids.dtype.kind not in "iu"
    runs = {
        "segment": np.zeros(len(first)),
        "row": first,
        "length": lengths,
        "successor": np.where(stored, np.cumsum(stored) - 1, -1),
        "source": origins.sources[first],
        "record": origins.records[first],
        "last_record": origins.records[last],
        "position": origins.positions[first],
        "t": np.full(len(first), np.nan) if rows.t is None else rows.t[first],
        "first_obs": hash_rows({key: leaf[first] for key, leaf in rows.columns.items() if key[0] == "obs"}),
        "final_obs": final_obs,
        "reward": np.where(is_closing, 0, _sums(_leaves(rows.columns, "rewards"), first, np.float64)),
        "checksum": np.where(is_closing, 0, checksums(rows.columns, first)),
        "flags": rows.flags[last] | (rows.flags[first] & STARTS) | np.uint8(TEXT_ID * is_text),
        "id": _texts(rows.ids, first),
        "agent": _texts(rows.agents, first),
    }
    return Piece(policy, rows.columns, successors, origins.records.astype(np.uint32), Runs(runs))


def hash_rows(leaves: dict[Key, Array]) -> Array:
    """A number a row, never 0, that depends on its values and not on their types."""
    total = np.zeros(len(next(iter(leaves.values()))), np.uint64)
    for key, leaf in leaves.items():
        is_object, salt = leaf.dtype == object, np.uint64(xxhash.xxh32_intdigest(label(key).encode()))
        if is_object:
            leaf = np.array([xxhash.xxh3_64_intdigest(arrow.dump(cell)) for cell in leaf], np.uint64)
        rows = _flat(leaf)
        salts = np.arange(rows.shape[1], dtype=np.uint64) * _ODD + salt
        step = max(1, _HASHED_AT_ONCE // max(1, rows.shape[1]))
        for start in range(0, len(rows), step):
            part = rows[start : start + step]
            words = (part if is_object else part.astype(np.float64).view(np.uint64)) + salts
            for shift in (32, 29):
                words ^= words >> np.uint64(shift)
                words *= _ODD
            total[start : start + step] += np.einsum("ij->i", words ^ (words >> np.uint64(32)))
    return total | np.uint64(1)


def differing_rows(a: Array, b: Array) -> Array:
    """Bit for bit, so that NaN equals itself and a successor can be served from the next row."""
    if a.dtype == object:
        return np.array([arrow.dump(x) != arrow.dump(y) for x, y in zip(a, b, strict=True)], bool)
    word = f"u{a.dtype.itemsize}"
    unequal = _flat(a).view(word) != _flat(b).view(word)
    if np.count_nonzero(unequal) > len(a):
        return np.asarray(unequal.any(axis=1))
    found = np.zeros(len(a), bool)  # `any` is slow over short rows
    found[np.flatnonzero(unequal) // max(1, unequal.shape[1])] = True
    return found


def _grouped_order(rows: Rows, origins: Origins, keep: Array | None) -> Array | None:
    """An order that brings each id's rows together, if several environments took turns. None for no change."""
    labels = [values for values in (rows.agents, rows.ids) if values is not None]
    if not labels or rows.flags[0] & DECLARED:
        return keep
    heads = np.flatnonzero(changes(origins.barriers, *labels))
    keys = [codes(_texts(values, heads)) if values.dtype == object else values[heads] for values in labels]
    order = np.lexsort((*keys, origins.barriers[heads]))
    if changes(*(key[order] for key in keys), origins.barriers[heads][order]).all():
        return keep
    ranks = np.repeat(np.argsort(order), np.diff(heads, append=len(rows.flags)))
    return np.argsort(ranks, kind="stable") if keep is None else keep[np.argsort(ranks[keep], kind="stable")]


def _take(rows: Rows, order: Array) -> Rows:
    columns, successors = (
        {k: v.take(order, 0) for k, v in leaves.items()} for leaves in (rows.columns, rows.successors)
    )
    ids, agents, t = (None if values is None else values[order] for values in (rows.ids, rows.agents, rows.t))
    return Rows(columns, successors, rows.has_successor[order], ids, agents, t, rows.flags[order], [])


def _run_starts(rows: Rows, origins: Origins) -> Array:
    if rows.flags[0] & DECLARED:
        starts = changes(origins.barriers, origins.records)
    else:
        starts = changes(origins.barriers, *(values for values in (rows.ids, rows.agents) if values is not None))
        starts[1:] |= rows.flags[:-1] & ENDS != 0
        if rows.t is not None:
            steps = np.diff(rows.t)
            # Rows that share a `t` are of episodes that take turns, so a neighbour's t + 1 proves nothing.
            tied = np.flatnonzero((steps == 0) & ~starts[1:])
            starts[tied] = starts[tied[tied + 2 < len(starts)] + 2] = True
            starts[1:] |= (steps != 1) | (rows.t[1:] != np.floor(rows.t[1:]))
        starts[1:] |= (rows.flags[:-1] & CLOSING != 0) | (rows.flags[1:] & (STARTS | CLOSING) != 0)
    for key, successors in rows.successors.items():
        starts[1:] |= differing_rows(successors[:-1], rows.columns[key][1:]) & rows.has_successor[:-1]
    return starts


def _leaves(columns: dict[Key, Array], name: str) -> list[Array]:
    return [leaf for key, leaf in columns.items() if key[0] == name and leaf.dtype.kind in "biuf" and leaf.size]


def checksums(columns: dict[Key, Array], first: Array) -> Array:
    """Sums that add up over an episode's runs, and are the same whichever type held the values."""
    total = np.zeros(len(first), np.uint32)
    for name, weight in CHECKSUM_WEIGHTS.items():
        with np.errstate(over="ignore"):
            words = [
                v if v.dtype == np.uint8 else v.astype(np.float32, copy=False).view(np.uint32)
                for v in _leaves(columns, name)
            ]
        total += _sums(words, first, np.uint32) * np.uint32(weight)
    return total


def _sums(leaves: Iterable[Array], first: Array, dtype: type) -> Array:
    total: Array = np.zeros(len(first), dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        for leaf in leaves:
            total += np.add.reduceat(leaf.reshape(-1), first * math.prod(leaf.shape[1:]), dtype=dtype)
    return total


def _flat(leaf: Array) -> Array:
    return leaf.reshape(len(leaf), math.prod(leaf.shape[1:]))


def _texts(values: Array | None, rows: Array) -> pa.Array:
    if values is None:
        return pa.nulls(len(rows), pa.large_string())
    if values.dtype.kind in "iu":
        return arrow.from_numpy(values[rows]).cast(pa.large_string())
    return arrow.from_texts([str(value).encode(errors="replace") for value in values[rows].tolist()])
