"""A Lightning DataModule."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from rlfeed.episodes import Episodes, Mixture, load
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

Part = Episodes | Mixture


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
        self._parts: tuple[Part, Part | None] | None = None
        self._weights = options.get("weights")
        self._training: _Training | None = None
        self._state: Mapping[str, Any] | None = None

    @property
    def parts(self) -> tuple[Part, Part | None]:
        """The training and the validation episodes. Each source of a mix is split by itself."""
        if self._parts is None:
            self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if self.seed is None else self.seed
            whole = self._source if isinstance(self._source, Mixture) else load(self._source)
            if not self._validation:
                self._parts = whole, None
            elif isinstance(whole, Mixture):
                halves = zip(*(part.split(1 - self._validation, self.seed) for part in whole.sources), strict=True)
                self._parts = (
                    Mixture(next(halves), whole.shares, whole.names),
                    Mixture(next(halves), whole.shares, whole.names),
                )
            else:
                self._parts = training, _ = whole.split(1 - self._validation, self.seed)
                self._weights = _weights_of(training, whole, self._options.get("weights"))
        return self._parts

    @property
    def stats(self) -> Stats:
        return resolve_stats(self._options.get("normalize", ()), self.parts[0].stats)

    def train_dataloader(self) -> _Training:
        state = self._training.state_dict() if self._training else self._state
        self._training = _Training(self._feed(self.parts[0], weights=self._weights))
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

    def _feed(self, episodes: Part, **fixed: Any) -> Feed:
        place = {"rank": self.trainer.global_rank, "world_size": self.trainer.world_size} if self.trainer else {}
        options: dict[str, Any] = (
            self._options | place | fixed | {"seed": self.seed, "normalize": self.stats, "epochs": 1}
        )
        return episodes.batches(self.batch_size, self._sample, **options)


def _weights_of(part: Episodes, whole: Episodes, weights: Any) -> Any:
    """The share of weights an episode or a step that belongs to `part`."""
    kept = np.isin(whole.view.numbers, part.view.numbers)
    for mask in (kept, kept.repeat(whole.view.lengths)) if np.ndim(weights) else ():
        if len(weights) == len(mask):
            return np.asarray(weights)[mask]
    return weights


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
