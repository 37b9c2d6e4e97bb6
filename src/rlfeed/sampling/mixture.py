"""Samples of several views in given shares."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rlfeed.batch import Array, label
from rlfeed.errors import ConfigError
from rlfeed.sampling.columns import Leaves, refuse_if_stored
from rlfeed.sampling.order import derive
from rlfeed.sampling.sampler import Request, Sampler, resolve_stats
from rlfeed.sampling.statistics import compute_stats, pooled
from rlfeed.store.index import offsets
from rlfeed.store.manifest import digest
from rlfeed.store.view import View

_SHARE_BITS = 31


class MixedSampler:
    """Deals positions to the sources like a line is drawn on pixels, so any stretch has the asked shares.

    Each source goes through its own samples in its own order, epoch after epoch, at the pace of its share.
    """

    def __init__(self, views: Sequence[View], shares: Sequence[float], names: Array, request: Request) -> None:
        if request.weights is not None:
            raise ConfigError("A mix takes its weights in `rlfeed.mix`, not in `batches`.")
        if len({tuple(view.default_columns) for view in views}) > 1 and request.columns is None:
            kinds = "; ".join(f"{name}: {', '.join(v.default_columns)}" for name, v in zip(names, views, strict=True))
            raise ConfigError(f"The sources have different columns ({kinds}). Choose shared ones with `columns`.")
        columns = [request.columns] if isinstance(request.columns, str) else request.columns
        for view in views if "source" in (columns or ()) else ():
            refuse_if_stored("source", view)
        columns = columns and [name for name in columns if name != "source"]
        self.stats = resolve_stats(
            request.normalize,
            lambda chosen: pooled([compute_stats(v, chosen, v.store.fetcher.cache) for v in views], shares),
        )
        self._samplers = [Sampler(view, replace(request, columns=columns, normalize=self.stats)) for view in views]
        self._names, self._first_ids = names, offsets(np.array([len(view.store.episodes) for view in views]))
        # Each source takes a part of what those before it left.
        left = np.cumsum(shares[::-1])[::-1]
        self._parts = [round(s / rest * 2**_SHARE_BITS) if s else 0 for s, rest in zip(shares, left, strict=True)]
        self._types = self._common_types()
        self.size = sum(sampler.size for sampler, part in zip(self._samplers, self._parts, strict=True) if part)
        self.sample_bytes = max(sampler.sample_bytes for sampler in self._samplers)
        self.num_left_out = sum(sampler.num_left_out for sampler in self._samplers)
        self.is_random = self._samplers[0].is_random

    def identity(self) -> dict[str, Any]:
        parts = [sampler.identity() for sampler in self._samplers]
        return {
            "fingerprint": digest("".join(part["fingerprint"] for part in parts).encode()),
            "order": f"a mix {self._parts} of {'; '.join(part['order'] for part in parts)}",
            "version": [part["version"] for part in parts],
        }

    def take(self, positions: Array, seed: int) -> Leaves:
        leaves = {key: np.empty((len(positions), *shape), dtype) for key, (dtype, shape) in self._types.items()}
        sources, rows = np.empty(len(positions), np.int64), np.arange(len(positions))
        for number, (sampler, part) in enumerate(zip(self._samplers, self._parts, strict=True)):
            before = _times(positions, part)
            own = _times(positions + 1, part) > before
            chosen = rows[own]
            sources[chosen] = number
            for key, leaf in sampler.take(before[own], derive(seed, number)).items() if len(chosen) else ():
                _scatter(leaves[key], chosen, leaf + self._first_ids[number] if key == ("eps_id",) else leaf)
            positions, rows = (positions - before)[~own], rows[~own]
        return leaves | {("source",): self._names.take(sources)}

    def _common_types(self) -> dict[Any, tuple[np.dtype[Any], tuple[int, ...]]]:
        examples = [sampler.take(np.zeros(1, np.int64), 0) for sampler in self._samplers]
        shapes = [{label(key): leaf.shape[1:] for key, leaf in example.items()} for example in examples]
        for name, found in zip(self._names, shapes, strict=True):
            if found != shapes[0]:
                raise ConfigError(f"Sources {self._names[0]} and {name} differ in shape: {shapes[0]} against {found}.")
        return {k: (np.result_type(*(example[k] for example in examples)), v.shape[1:]) for k, v in examples[0].items()}


def _times(values: Array, part: int) -> Array:
    """floor(values * part / 2^31), without overflow."""
    return np.asarray((values >> _SHARE_BITS) * part + ((values & (2**_SHARE_BITS - 1)) * part >> _SHARE_BITS))


def _scatter(target: Array, rows: Array, values: Array) -> None:
    if target.ndim > 1 and target.dtype == values.dtype != object and target.size:
        # Whole rows as single items move several times faster.
        row = np.dtype((np.void, target[0].nbytes))
        target, values = (array.reshape(len(array), -1).view(row)[:, 0] for array in (target, values))
    target[rows] = values
