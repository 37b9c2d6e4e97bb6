"""Computes column statistics in one pass and bounded memory, and keeps them in the cache."""

from __future__ import annotations

import math
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import fields
from itertools import compress
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from rlfeed.batch import Array, Key, label
from rlfeed.errors import ConfigError, suggestion
from rlfeed.sampling.stats import LEVELS, ColumnStats, Stats
from rlfeed.store.cache import CacheEntry
from rlfeed.store.manifest import digest
from rlfeed.store.view import View

EXACT_NUMBERS = 2**24
_SAMPLED_NUMBERS = 2**22


def numeric_columns(view: View) -> list[str]:
    return list(dict.fromkeys(str(key[0]) for key, spec in view.schema.items() if spec.dtype.kind in "biuf"))


def compute_stats(view: View, names: Sequence[str] | None, cache: Path) -> Stats:
    numeric = numeric_columns(view)
    for name in names or ():
        if name not in numeric:
            raise ConfigError(f"There is no stored column of numbers named {name!r}. {suggestion(name, numeric)}")
    if not len(view):
        raise ConfigError("There are no episodes to describe: the selection is empty.")
    keys = [
        k for k, s in view.schema.items() if k[0] in (numeric if names is None else names) and s.dtype.kind in "biuf"
    ]
    entry = CacheEntry(cache, digest(f"statistics 1 {view.content_key}".encode()), f"statistics of {view.store.name}")
    paths = {key: entry.path / f"{digest(repr(key).encode())}.npz" for key in keys}
    found = {key: stats for key in keys if (stats := _read(paths[key]))}
    if absent := [key for key in keys if key not in found]:
        found |= _measure(view, absent)
        for key in absent:
            draft = entry.path / f"{uuid.uuid4().hex}.npz"
            np.savez(draft, **{field.name: getattr(found[key], field.name) for field in fields(ColumnStats)})
            draft.replace(paths[key])
        entry.settle()
    return Stats({key: found[key] for key in keys})


def pooled(parts: Sequence[Stats], shares: Sequence[float]) -> Stats:
    """The mean and spread of a mixture, for normalising it. Percentiles are left out."""
    leaves = {}
    parts, shares = list(compress(parts, shares)), list(filter(None, shares))
    for key in (key for key in parts[0].leaves if all(key in part.leaves for part in parts)):
        own = [part.leaves[key] for part in parts]
        if len(shapes := {s.mean.shape for s in own}) > 1:
            raise ConfigError(f"The sources differ in the shape of {label(key)!r}: {sorted(shapes)}.")
        mean = np.average([s.mean for s in own], axis=0, weights=shares)
        variance = np.average([s.std**2 + (s.mean - mean) ** 2 for s in own], axis=0, weights=shares)
        low, high = np.min([s.min for s in own], axis=0), np.max([s.max for s in own], axis=0)
        count = np.sum([s.count for s in own], axis=0)
        leaves[key] = ColumnStats(count, mean, np.sqrt(variance), low, high, np.full_like(own[0].percentiles, np.nan))
    return Stats(leaves)


def _read(path: Path) -> ColumnStats | None:
    """None if it is absent, or was cut short by a power failure."""
    with suppress(OSError, EOFError, ValueError, BadZipFile), np.load(path) as arrays:
        return ColumnStats(**arrays)
    return None


def _measure(view: View, keys: list[Key]) -> dict[Key, ColumnStats]:
    from rlfeed.sampling.columns import Columns  # compiled code, which kept statistics don't need

    reader = Columns(view)

    def measure(name: str) -> dict[Key, ColumnStats]:
        own = {key: _Accumulator(view.schema[key].shape, view.num_steps) for key in keys if key[0] == name}
        for chunk in reader.scan([name], 2**20):
            for key, accumulator in own.items():
                accumulator.add(chunk[key])
        return {key: accumulator.result() for key, accumulator in own.items()}

    # Two columns at a time, so that a wide table's kept values don't add up.
    names = list(dict.fromkeys(str(key[0]) for key in keys))
    reader.open(names)
    with ThreadPoolExecutor(2) as pool:
        return {key: stats for found in pool.map(measure, names) for key, stats in found.items()}


class _Accumulator:
    """Merges each chunk's mean and squared deviations in float64, which loses nothing to a large mean."""

    def __init__(self, shape: tuple[int, ...], steps: int) -> None:
        self._shape, width = shape, math.prod(shape)
        self._count, self._mean, self._squares = np.zeros(width, np.int64), np.zeros(width), np.zeros(width)
        self._min, self._max = np.full(width, np.inf), np.full(width, -np.inf)
        self._share = 1.0 if steps * width <= EXACT_NUMBERS else max(1024, _SAMPLED_NUMBERS / width) / steps
        self._kept: list[Array] = []
        self._random = np.random.default_rng(0)

    def add(self, chunk: Array) -> None:
        rows = chunk.reshape(len(chunk), -1)
        self._kept.append(rows.copy() if self._share >= 1 else rows[self._random.random(len(rows)) < self._share])
        # Reductions are fast along the axis that lies together in memory, so make that the longer one.
        values = rows.astype(np.float64, order="F" if len(rows) > rows.shape[1] else "C")
        finite = np.isfinite(values)
        mask: Array | bool = True if finite.all() else finite
        count = finite.sum(axis=0)
        self._min = np.minimum(self._min, values.min(axis=0, where=mask, initial=np.inf))
        self._max = np.maximum(self._max, values.max(axis=0, where=mask, initial=-np.inf))
        with np.errstate(over="ignore", invalid="ignore"):
            mean = values.sum(axis=0, where=mask) / np.maximum(count, 1)
            values -= mean
            squares = np.square(values, out=values).sum(axis=0, where=mask)
            shift, weight = mean - self._mean, count / np.maximum(self._count + count, 1)
            self._squares += squares + shift**2 * self._count * weight
            self._mean += shift * weight
        self._count += count

    def result(self) -> ColumnStats:
        spread = np.sqrt(self._squares / np.maximum(self._count, 1))
        figures = [np.where(self._count > 0, f, np.nan) for f in (self._mean, spread, self._min, self._max)]
        percentiles = self._percentiles()
        percentiles[0], percentiles[-1] = figures[2:]
        count, mean, std, low, high = (figure.reshape(self._shape) for figure in (self._count, *figures))
        return ColumnStats(count, mean, std, low, high, percentiles.reshape(len(LEVELS), *self._shape))

    def _percentiles(self) -> Array:
        ordered = np.concatenate([rows.T for rows in self._kept], axis=1)
        if ordered.dtype.kind == "f":
            ordered[np.isinf(ordered)] = np.nan
        ordered = np.ascontiguousarray(ordered)
        ordered.sort(axis=1, kind="stable" if ordered.itemsize == 1 else None)
        last = np.maximum(np.isfinite(ordered).sum(axis=1) - 1, 0)[:, None]
        places = last * np.array(LEVELS)
        below, above = (
            np.take_along_axis(ordered, round_(places).astype(int), 1).astype(float) for round_ in (np.floor, np.ceil)
        )
        return np.asarray((below + (above - below) * (places % 1)).T)
