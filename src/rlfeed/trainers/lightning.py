"""A Lightning DataModule."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rlfeed.episodes import Episodes, load
from rlfeed.errors import require
from rlfeed.sampling.feed import Feed
from rlfeed.sampling.kinds import Sample, Transitions
from rlfeed.sampling.sampler import resolve_stats
from rlfeed.sampling.stats import Stats
from rlfeed.trainers.tensors import to_tensors

if TYPE_CHECKING:
    from lightning import pytorch as lightning
else:
    lightning = require("lightning.pytorch", "lightning")


class EpisodeDataModule(lightning.LightningDataModule):
    """Training and validation batches from disjoint episodes. `validation` is a share of them, and may be 0.

    `seed` defaults to that of `seed_everything`, or 0. Other keywords are those of `Episodes.batches`.
    `normalize` takes its statistics from the training episodes, and leaves them in `stats`.
    """

    def __init__(
        self,
        source: Any,
        batch_size: int = 256,
        sample: Sample = Transitions(),
        *,
        validation: float = 0.1,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.batch_size, self.seed = batch_size, seed
        self._source, self._sample, self._validation, self._options = source, sample, validation, options
        self._parts: tuple[Episodes, Episodes | None] | None = None
        self._training: _Training | None = None
        self._state: Mapping[str, Any] | None = None

    @property
    def parts(self) -> tuple[Episodes, Episodes | None]:
        """The training and the validation episodes."""
        if self._parts is None:
            self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if self.seed is None else self.seed
            episodes = load(self._source)
            self._parts = episodes.split(1 - self._validation, self.seed) if self._validation else (episodes, None)
        return self._parts

    @property
    def stats(self) -> Stats:
        return resolve_stats(self._options.get("normalize", ()), self.parts[0].stats)

    def train_dataloader(self) -> _Training:
        state = self._training.state_dict() if self._training else self._state
        self._training = _Training(self._feed(self.parts[0]))
        self._training.feed.schedule = replace(self._training.feed.schedule, repeat_to_fill=True)
        if state:
            self._training.load_state_dict(state)
        return self._training

    def val_dataloader(self) -> _Validation | list[Any]:
        episodes = self.parts[1]
        return (
            [] if episodes is None else _Validation(self._feed(episodes, shuffle=False, weights=None, drop_last=False))
        )

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self.seed, "feed": self._training.state_dict() if self._training else self._state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._parts = self._parts if self.seed == state_dict["seed"] else None
        self.seed, self._state, self._training = state_dict["seed"], state_dict["feed"], None

    def _feed(self, episodes: Episodes, **fixed: Any) -> Feed:
        place = {"rank": self.trainer.global_rank, "world_size": self.trainer.world_size} if self.trainer else {}
        options: dict[str, Any] = (
            self._options | place | fixed | {"seed": self.seed, "normalize": self.stats, "epochs": 1}
        )
        return episodes.batches(self.batch_size, self._sample, **options)


class _Validation:
    def __init__(self, feed: Feed) -> None:
        self.feed = feed

    def __len__(self) -> int:
        return len(self.feed)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self.feed.seek(0)
        return map(to_tensors, self.feed)


class _Training:
    """One unbroken stream of batches: an epoch that the Trainer cuts short is taken up by the next."""

    def __init__(self, feed: Feed) -> None:
        self.feed = feed

    def __len__(self) -> int:
        return len(self.feed)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for _ in range(len(self)):
            batch = next(self.feed, None)
            yield to_tensors(next(self.feed) if batch is None else batch)

    def state_dict(self) -> dict[str, Any]:
        return self.feed.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.feed.load_state_dict(state)
