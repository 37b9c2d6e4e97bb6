"""`inspect`: what a source or a store holds."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from rlfeed.batch import Array, flatten, label
from rlfeed.episodes import Episodes, load
from rlfeed.errors import ConfigError
from rlfeed.sampling.stats import ColumnStats
from rlfeed.sources.places import Place
from rlfeed.store.index import ENDINGS

_BINS = 10
_LISTED_DIMENSIONS = 64


def inspect(
    source: Any, episode: int | None = None, html: str | os.PathLike[str] | None = None, **settings: Any
) -> dict[str, Any]:
    """A summary of anything that `load` takes, or of one `episode` of it, in plain values fit for JSON.

    With `html`, also writes a self-contained page with plots and `check`'s findings.
    """
    episodes = load(source, **settings)
    if not len(episodes):
        raise ConfigError("There are no episodes to inspect: the selection is empty.")
    if html is not None:
        from rlfeed.diagnostics.page import render

        page = render(episodes, _overview(episodes))
        with Place.of(html).guard():
            Path(html).write_text(page, encoding="utf-8")
    return _overview(episodes) if episode is None else _one_episode(episodes, episode)


def _overview(episodes: Episodes) -> dict[str, Any]:
    view, manifest = episodes.view, episodes.view.store.manifest
    own = view.store.episodes.runs_of(view.numbers)
    steps = np.bincount(view.store.runs["source"][own], view.store.runs.steps()[own], len(manifest.sources))
    endings = np.bincount(view.endings, minlength=len(ENDINGS)).tolist()
    return {
        "store": view.store.name,
        "version": manifest.version,
        **view.extent(),
        "endings": {name: sum(n for n, e in zip(endings, ENDINGS, strict=True) if e == name) for name in ENDINGS},
        "length": _distribution(view.lengths),
        "return": _distribution(episodes.returns) if view.has_rewards else None,
        "columns": [row for policy in view.policies for row in _columns(episodes.select(policy=policy), policy)],
        "shards": [part.extent() for part in view.shards(min(manifest.shards or 1, view.num_steps))],
        "sources": [
            {"file": source.name, "bytes": source.size, "steps": int(count), "removed": source.removed}
            for source, count in zip(manifest.sources, steps, strict=True)
        ],
        "skipped": episodes.skipped,
        "notes": episodes.notes,
    }


def _columns(episodes: Episodes, policy: str) -> list[dict[str, Any]]:
    stats, rows = episodes.stats().leaves, []
    for key, (dtype, shape) in episodes.view.schema.items():
        row: dict[str, Any] = {"name": label(key), "policy": policy, "dtype": dtype.name, "shape": list(shape)}
        rows.append(row | _figures(stats[key]) if key in stats and stats[key].count.any() else row)
    return rows


def _figures(stats: ColumnStats) -> dict[str, Any]:
    """Over all of a column's dimensions together, and then for each, if they are few."""
    seen = stats.count > 0
    counts, means, spreads = stats.count[seen], stats.mean[seen], stats.std[seen]
    mean = np.average(means, weights=counts)
    spread = np.sqrt(np.average(spreads**2 + (means - mean) ** 2, weights=counts))
    figures = {
        "mean": plain(mean),
        "std": plain(spread),
        "min": plain(stats.min[seen].min()),
        "max": plain(stats.max[seen].max()),
    }
    if stats.mean.size <= _LISTED_DIMENSIONS:
        each = {name: getattr(stats, name) for name in ("count", "mean", "std", "min", "max")} | {
            "median": stats.quantile(0.5)
        }
        figures["dimensions"] = {name: plain(values.reshape(-1)) for name, values in each.items()}
    return figures


def _distribution(values: Array) -> dict[str, Any] | None:
    values = values[np.isfinite(values)]
    if not len(values):
        return None
    low, high = values.min(), values.max()
    edges = np.linspace(low, high, _BINS + 1)
    if values.dtype.kind == "i":
        edges = np.arange(low, high + 1 + (width := -(-(high - low + 1) // _BINS)), width)[
            : -(-(high - low + 1) // width) + 1
        ]
    edges = np.unique(edges) if edges[-1] > edges[0] else np.array([low, high])
    figures = {"mean": values.mean(), "min": low, "median": np.median(values), "max": high}
    return {
        name: plain(value)
        for name, value in (figures | {"edges": edges, "counts": np.histogram(values, edges)[0]}).items()
    }


def _one_episode(episodes: Episodes, position: int) -> dict[str, Any]:
    if not -len(episodes) <= position < len(episodes):
        raise ConfigError(f"There is no episode {position}. They run from 0 to {len(episodes) - 1}.")
    one = episodes.select([position])
    first, steps = int(one.view.starts[0]), one[0]
    described = {name: plain(value) for name, value in one.index.to_pylist()[0].items()}
    places = {"starts_at": one.view.origin(0, first), "ends_at": one.view.origin(0, first + len(steps) - 1)}
    columns = {
        label(key): plain(leaf) if leaf[:1].size <= 1024 else f"{leaf.dtype}{list(leaf.shape)}"
        for key, leaf in flatten(steps).items()
    }
    return described | places | {"columns": columns}


def plain(value: Any) -> Any:
    """What strict JSON can hold. NaN and infinities become text."""
    if isinstance(value, np.ndarray | np.generic):
        is_plain = value.dtype.kind in "biu" or (value.dtype.kind == "f" and np.isfinite(value).all())
        return value.tolist() if is_plain else plain(value.tolist())
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, dict):
        return {name: plain(member) for name, member in value.items()}
    is_plain = value is None or isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value))
    return value if is_plain else str(value)
