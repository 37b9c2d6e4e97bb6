"""`load`, `Episodes` and `mix`: the face that users see."""

from __future__ import annotations

import functools
import html
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from rlfeed.batch import Array, Batch, label, nest
from rlfeed.cluster.connection import choose_runner
from rlfeed.config import make_config
from rlfeed.errors import ConfigError, DataError
from rlfeed.ingest.build import Builder
from rlfeed.opening import open_view
from rlfeed.sampling.kinds import Blocks, Sample, Transitions
from rlfeed.sampling.schedule import Schedule, check_rank
from rlfeed.sampling.statistics import compute_stats, pooled
from rlfeed.sampling.stats import Stats
from rlfeed.sources.places import Place
from rlfeed.store.folder import Folder
from rlfeed.store.index import ENDINGS
from rlfeed.store.schema import Spec
from rlfeed.store.store import Store
from rlfeed.store.view import View

if TYPE_CHECKING:
    import ray.data

    from rlfeed.sampling.columns import Columns
    from rlfeed.sampling.feed import Feed
    from rlfeed.sampling.sampler import Request, Source


def load(source: Any = None, **settings: Any) -> Episodes:
    """The episodes in paths, a store, a YAML config, a config dict or a loader function's result.

    The keywords are the config's keys (docs/config.md). Raw files are decoded once, into the cache.
    """
    if isinstance(source, Episodes):
        if given := [name for name, value in settings.items() if value is not None]:
            raise ConfigError(f"These episodes are loaded already, so `{given[0]}` can't apply to them.")
        return source
    return Episodes(open_view(make_config(source, **settings)))


class _Sampled:
    def batches(
        self,
        batch_size: int,
        sample: Sample = Transitions(),
        *,
        columns: Sequence[str] | None = None,
        seed: int | None = None,
        shuffle: bool | Blocks | str = True,
        epochs: int | None = 1,
        rank: int = 0,
        world_size: int = 1,
        drop_last: bool = False,
        normalize: Sequence[str] | Stats = (),
        weights: Any = None,
        prefetch_bytes: int = 64 * 2**20,
    ) -> Feed:
        """A resumable iterator of batches: see docs/sampling.md. Raises ConfigError if no such sample can exist."""
        from rlfeed.sampling.feed import Feed
        from rlfeed.sampling.sampler import Request

        source = self._source(Request(sample, columns, shuffle, normalize, weights))
        return Feed(
            source, Schedule(source.size, batch_size, epochs, rank, world_size, drop_last), seed, prefetch_bytes
        )

    def _source(self, request: Request) -> Source:
        raise NotImplementedError


class Episodes(_Sampled):
    """Whole episodes in a store. Selections share its files, and pickle as a reference to it."""

    def __init__(self, view: View) -> None:
        self.view = view

    def __reduce__(self) -> tuple[Any, ...]:
        return Episodes, (self.view,)

    def __len__(self) -> int:
        return len(self.view)

    @property
    def num_steps(self) -> int:
        return self.view.num_steps

    @property
    def version(self) -> int:
        return self.view.store.manifest.version

    @property
    def policies(self) -> list[str]:
        return self.view.policies

    @property
    def schema(self) -> dict[str, Any]:
        """Column name -> Spec(dtype, shape) of one step, nested as the column is."""
        stored = nest(self.view.schema)
        flag, number = Spec(np.dtype(bool), ()), Spec(np.dtype(np.int64), ())
        derived = {"new_obs": stored["obs"], "terminateds": flag, "truncateds": flag, "eps_id": number, "t": number}
        return {name: (stored | derived)[name] for name in self.view.all_columns(complete=True)}

    @functools.cached_property
    def index(self) -> pa.Table:
        """A row an episode: eps_id, length, return, ending, source_id, file, record, policy."""
        return self.view.table(self.returns)

    @functools.cached_property
    def returns(self) -> Array:
        """Each episode's sum of rewards."""
        view = self.view
        returns: Array = view.store.episodes["return"][view.numbers]
        for position in np.flatnonzero(view.lengths != view.store.episodes["length"][view.numbers]):
            returns[position] = np.sum(self[position].get("rewards", 0), dtype=np.float64)
        return returns if view.has_rewards else np.full(len(view), np.nan)

    @property
    def skipped(self) -> list[dict[str, Any]]:
        """The records that `on_error="skip"` left out: file, record and cause."""
        manifest = self.view.store.manifest
        return [
            {"file": manifest.sources[s.source].name, "record": s.record, "cause": s.cause} for s in manifest.skipped
        ]

    @property
    def notes(self) -> list[str]:
        """Files and columns that were passed over, and why."""
        return self.view.store.manifest.notes

    def __getitem__(self, position: Any) -> Any:
        """One whole episode as a Batch. A slice, a mask or a list gives a selection."""
        if not isinstance(position, int | np.integer):
            return self.select(position)
        if not -len(self) <= position < len(self):
            raise IndexError(f"There is no episode {position}: there are {len(self)}.")
        view, own = self.view, slice(position % len(self), position % len(self) + 1)
        if len(view.policies) > 1:
            return Episodes(view.select(own))[0]
        names = self._names[bool(view.has_successor[position])]
        return Batch(nest(self._columns.stretches(names, np.array([own.start]), view.starts[own], view.lengths[own])))

    def __iter__(self) -> Iterator[Batch]:
        if len(self.policies) > 1:
            return map(self.__getitem__, range(len(self)))
        return self._columns.episodes(self._names) if len(self) else iter(())

    def select(self, which: Any = slice(None), *, policy: str | None = None) -> Episodes:
        """The episodes at these positions, in this order, or where a mask is true. Nothing is copied."""
        view = self.view.select(which if isinstance(which, slice) else self._positions(which))
        return Episodes(view.of_policy(policy) if policy is not None else view)

    def split(self, fraction: float, seed: int = 0) -> tuple[Episodes, Episodes]:
        """A random `fraction` of the episodes, and the rest. Neither is empty."""
        from rlfeed.sampling.order import derive, shuffled

        if not 0 < fraction < 1 or len(self) < 2:
            raise ConfigError(
                f"A split needs a fraction between 0 and 1 and two episodes, not {fraction} and {len(self)}."
            )
        count = min(max(round(fraction * len(self)), 1), len(self) - 1)
        first = shuffled(np.arange(len(self)), len(self), derive(seed, "split")) < count
        return self.select(first), self.select(~first)

    def shard(self, rank: int, world_size: int) -> Episodes:
        """One of `world_size` ranges of whole episodes, balanced by steps."""
        check_rank(rank, world_size)
        return Episodes(self.view.shards(world_size)[rank])

    def stats(self, columns: Sequence[str] | None = None) -> Stats:
        """Statistics of the stored columns of numbers. They are computed once and kept in the cache."""
        return compute_stats(
            self.view, [columns] if isinstance(columns, str) else columns, self.view.store.fetcher.cache
        )

    def save(
        self,
        path: str | os.PathLike[str],
        shards: int | None = None,
        *,
        compress: bool = False,
        overwrite: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Episodes:
        """Write these episodes as a store, and open it. `overwrite` lets them be a new version of an existing one."""
        view, cache = self.view, self.view.store.fetcher.cache
        folder = Folder(Place.of(path, storage_options or view.store.fetcher.folder.place.options))
        config = make_config(folder.place.name, cache_dir=cache)
        if not len(view):
            raise ConfigError("There are no episodes to save: the selection is empty.")
        if not overwrite and folder.versions():
            raise ConfigError(
                f"{folder.place.name} holds a store already. Pass overwrite=True to commit a new version."
            )
        builder = Builder(folder, config, choose_runner(config), shards, compress)
        if view.is_cut:
            builder.from_loaded(map(_without_numbering, self), f"pieces of {view.store.name}")
        else:
            builder.from_view(view)
        return Episodes(View.whole(Store.open(folder, cache)))

    def export(self, path: str | os.PathLike[str], to: str, **options: Any) -> list[str]:
        """Write these episodes as "parquet", "json", "minari" or "d4rl". See `rlfeed.export.export`."""
        from rlfeed.export import export

        return export(self.view, path, to, **options)

    def to_ray(self, parallelism: int | None = None) -> ray.data.Dataset:
        """A Ray dataset with a row a step. Starts Ray, on loopback, if it isn't running."""
        from rlfeed.cluster.datasets import to_dataset

        return to_dataset(self.view, self.view.all_columns(), parallelism)

    def __repr__(self) -> str:
        return f"Episodes({len(self):,} episodes, {self.num_steps:,} steps)"

    def _repr_html_(self) -> str:
        endings = np.bincount(self.view.endings, minlength=len(ENDINGS))
        rows = {name: f"{sum(endings[i] for i, e in enumerate(ENDINGS) if e == name):,}" for name in ENDINGS}
        try:
            rows |= {label(key): repr(spec) for key, spec in self.view.schema.items()}
        except DataError:
            rows["policies"] = ", ".join(self.policies)
        cells = "".join(f"<tr><th>{html.escape(k)}</th><td>{html.escape(v)}</td></tr>" for k, v in rows.items())
        return f"<table><caption>{self!r}</caption>{cells}</table>"

    def _source(self, request: Request) -> Source:
        from rlfeed.sampling.sampler import Sampler

        return Sampler(self.view, request)

    @functools.cached_property
    def _columns(self) -> Columns:
        from rlfeed.sampling.columns import Columns

        columns = Columns(self.view)
        if self.view.store.is_at_hand:
            columns.open(list(columns.stored))
        return columns

    @functools.cached_property
    def _names(self) -> dict[bool, list[str]]:
        return {complete: self.view.all_columns(complete) for complete in (False, True)}

    def _positions(self, which: Any) -> Array:
        chosen = np.asarray(which.to_numpy(zero_copy_only=False) if isinstance(which, pa.Array) else which)
        if chosen.dtype == bool and chosen.shape == (len(self),):
            return np.flatnonzero(chosen)
        if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "iu"):
            raise ConfigError(
                f"Select by a mask of {len(self)} booleans or by positions, not {chosen.dtype}{list(chosen.shape)}."
            )
        if chosen.size and not -len(self) <= chosen.min() <= chosen.max() < len(self):
            raise ConfigError(f"Positions run from 0 to {len(self) - 1}, not from {chosen.min()} to {chosen.max()}.")
        return chosen.astype(np.int64)


def _without_numbering(episode: Batch) -> dict[str, Any]:
    return {name: values for name, values in episode.items() if name not in ("t", "source_t")}


class Mixture(_Sampled):
    """Sources to be sampled in given shares. Made by `mix`."""

    def __init__(self, sources: Sequence[Episodes], shares: Sequence[float], names: Array) -> None:
        self.sources, self.shares, self.names = list(sources), list(shares), names

    def stats(self, columns: Sequence[str] | None = None) -> Stats:
        """The mean, spread and range of the sources in their shares. There are no percentiles."""
        return pooled([source.stats(columns) for source in self.sources], self.shares)

    def _source(self, request: Request) -> Source:
        from rlfeed.sampling.mixture import MixedSampler

        return MixedSampler([source.view for source in self.sources], self.shares, self.names, request)


def mix(
    sources: Sequence[Any] | Mapping[Any, Any], weights: Sequence[float] | Mapping[Any, float] | None = None
) -> Mixture:
    """Sample several sources in fixed shares, equal by default.

    A batch's `source` column holds each sample's place in a list of sources, or its key in a dict of them.
    """
    names = np.array(list(sources), object) if isinstance(sources, Mapping) else np.arange(len(sources))
    if isinstance(weights, Mapping):
        if weights.keys() != set(names.tolist()):
            raise ConfigError(f"The weights name {list(weights)}, but the sources are {names.tolist()}.")
        weights = [weights[name] for name in names.tolist()]
    shares = np.ones(len(names)) if weights is None else np.array(weights, float)
    if shares.shape != names.shape or not (np.isfinite(shares).all() and shares.any() and shares.min() >= 0):
        raise ConfigError(f"{len(names)} sources need as many weights, none negative and not all zero, not {weights}.")
    loaded = [load(source) for source in (sources.values() if isinstance(sources, Mapping) else sources)]
    return Mixture(loaded, (shares / shares.sum()).tolist(), names)
