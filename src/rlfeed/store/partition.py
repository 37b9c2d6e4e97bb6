"""Divides episodes into shards: arithmetic only."""

from __future__ import annotations

import heapq

import numpy as np

from rlfeed.batch import Array
from rlfeed.errors import ConfigError
from rlfeed.store.index import offsets


def boundaries(lengths: Array, shards: int) -> Array:
    """The first step of each shard, and then the total, with the episodes laid end to end.

    Each boundary is an episode's, unless there are fewer episodes than shards.
    """
    starts = offsets(lengths)
    if shards < 1:
        raise ConfigError(f"The number of shards must be at least 1, not {shards}.")
    if starts[-1] < shards:
        raise ConfigError(f"Can't make {shards} shards of {starts[-1]} steps. Ask for fewer.")
    if len(lengths) < shards:
        return _cut_episodes(lengths, starts, shards)
    # Each shard takes its share of what is left, so that one long episode doesn't starve its neighbours.
    chosen = [0]
    for left in range(shards, 1, -1):
        target = starts[chosen[-1]] + (starts[-1] - starts[chosen[-1]]) / left
        above = int(np.searchsorted(starts, int(np.ceil(target))))
        nearest = above - 1 if target - starts[above - 1] < starts[above] - target else above
        chosen.append(min(max(nearest, chosen[-1] + 1), len(lengths) - left + 1))
    return starts[[*chosen, len(lengths)]]


def _cut_episodes(lengths: Array, starts: Array, shards: int) -> Array:
    # Always cut once more the episode whose pieces are longest.
    longest = [(-float(length), episode, 1) for episode, length in enumerate(lengths)]
    heapq.heapify(longest)
    for _ in range(shards - len(lengths)):
        _, episode, pieces = longest[0]
        heapq.heapreplace(longest, (-lengths[episode] / (pieces + 1), episode, pieces + 1))
    cuts = [starts[e] + lengths[e] * piece // pieces for _, e, pieces in longest for piece in range(pieces)]
    return np.array([*sorted(cuts), starts[-1]])
