"""Which sample stands at each position. A pure function of the seed: nothing is stored or drawn."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import xxhash

from rlfeed.batch import Array
from rlfeed.errors import ConfigError
from rlfeed.sampling import kernels
from rlfeed.sampling.kinds import Blocks
from rlfeed.store.index import changes, offsets

_WEIGHT_TOTAL = 2**52
WEIGHT_STREAM, GOAL_STREAM = 1, 8


class Ruler:
    """Parts of given sizes, laid end to end. Finds a value's part in constant time."""

    def __init__(self, sizes: Array) -> None:
        self.starts = offsets(sizes)
        self.total = int(self.starts[-1])
        self._shift = max(0, (self.total // max(2 * len(sizes), 8192)).bit_length())
        marks = np.arange(0, self.total, 1 << self._shift)
        self._guide = (np.searchsorted(self.starts, marks, "right") - 1).astype(np.uint32)

    def divide(self, values: Array) -> tuple[Array, Array]:
        """Each value's part, and its offset in it. Values must be in range(total)."""
        parts, rests = np.empty((2, len(values)), np.int64)
        kernels.divide(values, self.starts, self._guide, self._shift, parts, rests)
        return parts, rests


def shuffled(positions: Array, size: int, seed: int) -> Array:
    """`positions` must rise, or else all be of one epoch."""
    samples = np.empty_like(positions)
    kernels.shuffle(positions, size, seed, samples)
    return samples


def uniforms(positions: Array, seed: int, stream: int) -> Array:
    numbers = np.empty(len(positions))
    kernels.uniforms(positions, seed, stream, numbers)
    return numbers


def derive(seed: int, *purpose: object) -> int:
    """A seed of its own for one purpose, from any integer."""
    return xxhash.xxh3_64_intdigest(repr((int(seed), *purpose)).encode()) >> 1


@dataclass(frozen=True)
class InOrder:
    size: int

    def __call__(self, positions: Array, seed: int) -> Array:
        return positions % self.size


@dataclass(frozen=True)
class Shuffled:
    size: int

    def __call__(self, positions: Array, seed: int) -> Array:
        return shuffled(positions, self.size, seed)


@dataclass(frozen=True)
class BlockShuffled:
    """Shuffles blocks of adjacent samples, and then the samples within each window of blocks."""

    size: int
    block: int
    window: int

    @classmethod
    def of(cls, size: int, step_bytes: int, blocks: Blocks) -> BlockShuffled:
        block = min(size, max(1, blocks.block_bytes // step_bytes))
        # Windows of equal size, so that the last is as well mixed as the others.
        count = -(-size // block)
        windows = -(-count // max(1, blocks.window_bytes // blocks.block_bytes))
        return cls(size, block, block * -(-count // windows))

    def __call__(self, positions: Array, seed: int) -> Array:
        epochs, places = np.divmod(positions, self.size)
        windows = places // self.window
        starts = np.flatnonzero(changes(epochs, windows))
        parts = zip(epochs[starts].tolist(), windows[starts].tolist(), np.split(places, starts[1:]), strict=True)
        return np.concatenate([self._in_window(derive(seed, epoch), window, own) for epoch, window, own in parts])

    def _in_window(self, seed: int, window: int, places: Array) -> Array:
        start, whole_blocks = window * self.window, self.size // self.block
        slots = start + shuffled(places - start, min(self.window, self.size - start), derive(seed, window))
        blocks, within = np.divmod(slots, self.block)
        blocks = np.where(blocks < whole_blocks, shuffled(blocks % whole_blocks, whole_blocks, seed), blocks)
        # Turning the whole by a seeded amount moves the blocks' edges, and the short last block, each epoch.
        samples: Array = (blocks * self.block + within + seed % self.size) % self.size
        return samples


class Weighted:
    """Draws with replacement. Each of a group's `sizes` adjacent samples has the group's weight."""

    def __init__(self, weights: Array, sizes: Array) -> None:
        if not np.isfinite(weights).all() or (weights < 0).any() or not (weights * sizes).any():
            raise ConfigError(
                f"Weights must be finite, not negative and not all zero, but run from {weights.min()} to "
                f"{weights.max()}. Shift or exponentiate returns that can be negative."
            )
        masses = weights / weights.max() * sizes
        self._ruler = Ruler(np.ceil(masses / masses.sum() * _WEIGHT_TOTAL).astype(np.int64))
        self._sizes, self._starts = sizes, offsets(sizes)
        self._digest = xxhash.xxh3_64_hexdigest(weights.tobytes())

    def __call__(self, positions: Array, seed: int) -> Array:
        groups, _ = self._ruler.divide((uniforms(positions, seed, WEIGHT_STREAM) * self._ruler.total).astype(np.int64))
        within = uniforms(positions, seed, WEIGHT_STREAM + 1) * self._sizes[groups]
        samples: Array = self._starts[groups] + within.astype(np.int64)
        return samples

    def __repr__(self) -> str:
        return f"Weighted({self._digest})"
