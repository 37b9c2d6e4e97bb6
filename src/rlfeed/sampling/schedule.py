"""Which positions make up each of a rank's batches: arithmetic only."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from rlfeed.batch import Array
from rlfeed.errors import ConfigError


@dataclass(frozen=True)
class Span:
    """`count` global batches of `stride` positions from `start` on. Of each, a rank has `rows` from `offset` on."""

    start: int
    count: int
    stride: int
    offset: int
    rows: int

    @property
    def stop(self) -> int:
        return self.start + self.count * self.stride

    def positions(self) -> Array:
        first = self.start + self.offset
        if self.stride == self.rows or self.count == 1:
            return np.arange(first, first + self.count * self.rows)
        return (np.arange(first, first + self.count * self.stride, self.stride)[:, None] + np.arange(self.rows)).ravel()


@dataclass(frozen=True)
class Schedule:
    size: int
    """Samples an epoch."""
    batch_size: int
    epochs: int | None = 1
    rank: int = 0
    world_size: int = 1
    drop_last: bool = False
    repeat_to_fill: bool = False
    """When a resumed epoch has fewer samples left than there are ranks, repeat some instead of idling ranks."""

    def __post_init__(self) -> None:
        settle_counts(self, "batch_size", "world_size", *(["epochs"] if self.epochs is not None else []))
        check_rank(self.rank, self.world_size)
        settle_counts(self, "rank", least=0)
        least = self.batch_size * self.world_size if self.drop_last else self.world_size
        if self.epochs is not None and self.size < least:
            raise ConfigError(
                f"An epoch has {self.size} samples, too few for {'a full' if self.drop_last else 'one'} "
                f"batch on each of {self.world_size} ranks."
            )

    def span(self, position: int, end: int | None, most: int) -> Span | None:
        """Up to `most` batches from `position` on. None if none is left before `end`, an epoch's end."""
        whole, offset = self.batch_size * self.world_size, self.rank * self.batch_size
        if end is None:
            return Span(position, most, whole, offset, self.batch_size)
        while position < end:
            left = self.size - position % self.size
            full, rest = divmod(left, whole)
            full -= bool(full and 0 < rest < self.world_size and not self.drop_last)
            if full:
                return Span(position, min(full, most), whole, offset, self.batch_size)
            share, extra = divmod(left, self.world_size)
            if not self.drop_last and (share or self.rank < extra):
                return Span(position, 1, left, self.rank * share + min(self.rank, extra), share + (self.rank < extra))
            if not self.drop_last and self.repeat_to_fill:
                return Span(position, 1, left, self.rank % left, 1)
            position += left
        return None

    def batches_per_epoch(self) -> int:
        full, rest = divmod(self.size, self.batch_size * self.world_size)
        return full + (rest >= self.world_size and not self.drop_last)


def settle_counts(owner: object, *names: str, least: int = 1) -> None:
    """Check these attributes, and make them plain ints: NumPy's would end up in a feed's state."""
    for name in names:
        object.__setattr__(owner, name, check_count(name, getattr(owner, name), least))


def check_count(name: str, value: object, least: int = 1) -> int:
    if not isinstance(value, int | np.integer) or isinstance(value, bool) or value < least:
        raise ConfigError(f"`{name}` must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def check_rank(rank: int, world_size: int) -> None:
    if not isinstance(rank, int | np.integer) or not 0 <= rank < world_size:
        raise ConfigError(f"`rank` must be from 0 to {world_size - 1}, not {rank!r}.")
