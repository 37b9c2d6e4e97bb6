"""Samples of one view, by position."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from rlfeed.batch import Array
from rlfeed.errors import ConfigError, brief
from rlfeed.sampling import packed
from rlfeed.sampling.columns import Columns, Leaves
from rlfeed.sampling.kinds import Blocks, Goals, Sample
from rlfeed.sampling.order import BlockShuffled, InOrder, Ruler, Shuffled, Weighted
from rlfeed.sampling.packed import PackedSamples, can_pack
from rlfeed.sampling.shapes import shape_of
from rlfeed.sampling.statistics import compute_stats
from rlfeed.sampling.stats import Stats
from rlfeed.store.cache import CacheEntry
from rlfeed.store.index import ranges
from rlfeed.store.manifest import digest
from rlfeed.store.view import View

_SCALED_AS = {"new_obs": "obs", "next_actions": "actions"}


class Source(Protocol):
    """What a feed draws from."""

    size: int
    sample_bytes: int
    num_left_out: int
    is_random: bool

    def identity(self) -> dict[str, Any]:
        """The `fingerprint` of the data, the `order` of sampling, and the store's `version`."""

    def take(self, positions: Array, seed: int) -> Leaves: ...


@dataclass(frozen=True, eq=False)
class Request:
    """What the user asked of `batches`, as far as it decides the samples."""

    sample: Sample
    columns: Sequence[str] | None = None
    shuffle: bool | Blocks | str = True
    normalize: Sequence[str] | Stats = ()
    weights: Any = None


class Sampler:
    def __init__(self, view: View, request: Request) -> None:
        if not len(view):
            raise ConfigError("There are no episodes to sample from: the selection is empty.")
        if not isinstance(request.weights, str | None):  # a copy, since pickling makes the order from it again
            request = replace(request, weights=np.array(request.weights))
        self._view, self._request, self._columns = view, request, Columns(view)
        names = view.default_columns if request.columns is None else request.columns
        self._shape = shape_of(request.sample, self._columns, names)
        self._ruler = Ruler(self._shape.counts)
        self.size, self.num_left_out = self._ruler.total, self._shape.num_left_out
        if not self.size:
            raise ConfigError(
                f"There is no sample of this kind: {self.num_left_out} last steps have no successor, and no "
                "episode has enough others. Leave `new_obs` out of `columns` to use those steps."
            )
        self._order = self._choose_order()
        self.is_random = not isinstance(self._order, InOrder) or isinstance(request.sample, Goals)
        self.stats = resolve_stats(
            request.normalize, lambda names: compute_stats(view, names, view.store.fetcher.cache)
        )
        self.stats.check(view.schema)
        # One sample shows which stored columns are read, and how large a sample is.
        plan, _ = self._shape.plan(*self._ruler.divide(np.zeros(1, np.int64)), np.zeros(1, np.int64), 0)
        self._columns.open([source for source, _ in plan.values()])
        example = self._read(np.zeros(1, np.int64))
        self.sample_bytes = sum(leaf.nbytes for leaf in example.values())
        is_scattered = isinstance(self._order, Shuffled | Weighted) and not self._shape.adjacent
        gains = is_scattered and not isinstance(request.sample, Goals) and can_pack(example, self.size)
        self._until_packing = max(self.size, packed.WORTHWHILE_AFTER) if gains else math.inf
        self._packed: PackedSamples | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Sampler, (self._view, self._request)

    def identity(self) -> dict[str, Any]:
        kind = self._request.sample
        spacing = [getattr(kind, name) for name in ("length", "pad", "stride") if hasattr(kind, name)]
        order = f"{self.size} samples {spacing or 'of a step'}, {self._order!r}"
        return {"fingerprint": self._view.fingerprint, "order": order, "version": self._view.store.manifest.version}

    def take(self, positions: Array, seed: int) -> Leaves:
        samples = self._order(positions, seed)
        self._until_packing -= len(samples)
        if self._until_packing < 0:
            self._until_packing = math.inf
            threading.Thread(target=self._pack, daemon=True).start()
        return self._packed.take(samples) if self._packed else self._read(samples, positions, seed)

    def _pack(self) -> None:
        view, scaling = self._view, [(k, s.mean.tolist(), s.std.tolist()) for k, s in self.stats.leaves.items()]
        recipe = repr(
            (packed.VERSION, view.content_key, self._request.sample, self._shape.names, self.sample_bytes, scaling)
        )
        with suppress(OSError):  # with no room in the cache, the store serves as before
            entry = CacheEntry(
                view.store.fetcher.cache, digest(recipe.encode()), f"packed samples of {view.store.name}"
            )
            self._packed = PackedSamples(entry, self.size, self._read)

    def _read(self, samples: Array, positions: Array | None = None, seed: int = 0) -> Leaves:
        """`positions` and `seed` are for the draws that a sample makes itself."""
        plan, ready = self._shape.plan(*self._ruler.divide(samples), samples if positions is None else positions, seed)
        adjacent = self._shape.adjacent or positions is None or isinstance(self._order, InOrder)
        leaves = self._columns.read(plan, self._request.sample.gamma, adjacent)
        scales = self.stats.leaves
        for key, leaf in leaves.items() if scales else ():
            source, at = plan[str(key[0])]
            found = scales.get((source, *key[1:])) or scales.get((_SCALED_AS.get(source, source), *key[1:]))
            if found is not None and leaf.shape[at.t.ndim :] == found.mean.shape:
                leaves[key] = found.normalize(leaf)
                if at.t.ndim > 1:
                    leaves[key][(at.nexts if source == "new_obs" else at.rows) == 0] = 0
        self._shape.finish(leaves)
        return leaves | ready

    def _choose_order(self) -> Callable[[Array, int], Array]:
        shuffle = Blocks() if self._request.shuffle == "blocks" else self._request.shuffle
        if not isinstance(shuffle, bool | np.bool_ | Blocks):
            raise ConfigError(f"`shuffle` must be True, False, 'blocks' or Blocks(...), not {shuffle!r}.")
        if self._request.weights is not None:
            if shuffle is not True:
                raise ConfigError("`weights` draw at random from all the data, so `shuffle` must be True.")
            return self._weighted(self._request.weights)
        if isinstance(shuffle, Blocks):
            return BlockShuffled.of(self.size, self._columns.step_bytes(["obs", "actions"]), shuffle)
        return Shuffled(self.size) if shuffle else InOrder(self.size)

    def _weighted(self, given: Any) -> Weighted:
        view, counts = self._view, self._shape.counts
        if isinstance(given, str):
            name = self._columns.check([given], ["return"])[0]
            if name == "return":
                given = view.store.episodes["return"][view.numbers]
            else:
                given = np.concatenate([next(iter(chunk.values())) for chunk in self._columns.scan([name])])
        if given.dtype.kind not in "biuf":
            raise ConfigError(f"`weights` must be numbers, not {brief(given.ravel()[:3].tolist())}.")
        weights = given.astype(np.float64, copy=False)
        if weights.shape == (len(view),):
            return Weighted(weights, counts)
        if weights.shape != (view.num_steps,):
            raise ConfigError(
                f"`weights` has shape {weights.shape}. "
                f"Give one an episode ({len(view)}) or one a step ({view.num_steps})."
            )
        episode = np.repeat(np.arange(len(view)), counts)
        t = self._shape.anchors(episode, ranges(np.zeros(len(view), np.int64), counts))
        return Weighted(weights[(view.offsets[:-1] - view.starts)[episode] + t], np.ones(self.size, np.int64))


def resolve_stats(normalize: Sequence[str] | Stats, compute: Callable[[list[str]], Stats]) -> Stats:
    if isinstance(normalize, Stats):
        return normalize
    if isinstance(normalize, bool) and normalize:
        raise ConfigError("`normalize` takes the names of columns, such as ['obs'], or a Stats.")
    names = [normalize] if isinstance(normalize, str) else list(normalize or ())
    return compute(names) if names else Stats({})
