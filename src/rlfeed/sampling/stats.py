"""Column statistics as users hold them: to look at, to apply, and to save beside a policy."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from rlfeed.batch import Array, Key, column, flatten, label, nest
from rlfeed.errors import ConfigError, suggestion
from rlfeed.store.schema import Spec

LEVELS = tuple(percent / 100 for percent in range(101))


@dataclass(frozen=True)
class ColumnStats:
    """Figures over the finite values of one array column. Each has the shape of one step's value."""

    count: Array
    mean: Array
    std: Array
    """Of the population: divided by the count."""
    min: Array
    max: Array
    percentiles: Array
    """[101, ...]: exact for a column of up to 2^24 numbers, and from a seeded sample of its steps beyond."""

    def quantile(self, level: float) -> Array:
        """Interpolated between the two nearest percentiles."""
        if not 0 <= level <= 1:
            raise ConfigError(f"A quantile's level is from 0 to 1, not {level}.")
        low, rest = divmod(round(level * 100, 9), 1)
        below = self.percentiles[int(low)]
        return np.asarray(below + rest * (self.percentiles[int(low) + 1] - below) if rest else below)

    def normalize(self, values: Array) -> Array:
        """(values - mean) / std as float32, or float64 if the values are. A constant is only shifted."""
        dtype = np.float64 if values.dtype == np.float64 else np.float32
        rounded = self.mean.astype(dtype)
        scaled: Array = np.subtract(values, rounded, dtype=np.result_type(values.dtype, dtype)).astype(
            dtype, copy=False
        )
        scaled -= (self.mean - rounded).astype(dtype)  # matters where the spread is tiny beside the mean
        scaled *= (1 / self._scale).astype(dtype)
        return scaled

    def denormalize(self, values: Array) -> Array:
        return np.asarray(values * self._scale + self.mean, np.result_type(values.dtype, np.float32))

    @property
    def _scale(self) -> Array:
        return np.where((self.max > self.min) & (self.std > 0), self.std, 1.0)


class Stats(Mapping[str, Any]):
    """Column name -> ColumnStats, nested as the column is."""

    def __init__(self, leaves: dict[Key, ColumnStats]) -> None:
        self.leaves = leaves

    def __getitem__(self, name: str) -> Any:
        leaves = self._of(name)
        # None holds the place of a tuple's member that has no statistics.
        ways = {key[: depth + 1] for key in leaves for depth in range(len(key))}
        earlier = {(*way[:-1], place) for way in ways if isinstance(way[-1], int) for place in range(way[-1])}
        return nest(leaves | dict.fromkeys(earlier - ways))

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(str(key[0]) for key in self.leaves))

    def __len__(self) -> int:
        return len({key[0] for key in self.leaves})

    def __repr__(self) -> str:
        return f"Stats({', '.join(map(label, self.leaves))})"

    def normalize(self, name: str, values: Any) -> Any:
        """Scale values of a column as `normalize=` does, such as the observations that a policy meets later."""
        return self._apply(ColumnStats.normalize, name, values)

    def denormalize(self, name: str, values: Any) -> Any:
        return self._apply(ColumnStats.denormalize, name, values)

    def _of(self, name: str) -> dict[Key, ColumnStats]:
        if not (leaves := column(self.leaves, name)):
            raise KeyError(f"No statistics of {name!r}. {suggestion(name, self)}")
        return leaves

    def _apply(self, scale: Callable[[ColumnStats, Array], Array], name: str, values: Any) -> Any:
        """Leaves with no statistics, such as text, stay as they are."""
        leaves = flatten(values)
        for key, stats in self._of(name).items():
            leaf = np.asarray(leaves.get(key))
            if key not in leaves or leaf.shape[max(0, leaf.ndim - stats.mean.ndim) :] != stats.mean.shape:
                found = f"shape {leaf.shape}" if key in leaves else "none"
                raise ConfigError(f"{label((name, *key))!r} has shape {stats.mean.shape}, but the values have {found}.")
            leaves[key] = scale(stats, leaf)
        return nest(leaves)

    def check(self, schema: Mapping[Key, Spec]) -> None:
        for key, stats in self.leaves.items():
            if key not in schema or schema[key].shape != stats.mean.shape:
                found = f"shape {schema[key].shape}" if key in schema else "no such column"
                raise ConfigError(
                    f"The statistics of {label(key)!r} have shape {stats.mean.shape}; the data has {found}."
                )

    def save(self, path: str | os.PathLike[str]) -> None:
        names = [field.name for field in fields(ColumnStats)]
        entries = [{"key": k} | {name: getattr(s, name).tolist() for name in names} for k, s in self.leaves.items()]
        Path(path).write_text(json.dumps({"rlfeed_stats": 1, "columns": entries}))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Stats:
        try:
            entries = json.loads(Path(path).read_bytes())["columns"]
            return cls({tuple(e.pop("key")): ColumnStats(**{n: np.array(v) for n, v in e.items()}) for e in entries})
        except (ValueError, TypeError, KeyError) as error:
            raise ConfigError(f"{path} is not a file that `Stats.save` wrote: {error!r}") from None
