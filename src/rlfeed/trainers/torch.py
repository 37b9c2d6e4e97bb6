"""A PyTorch dataset of ready batches."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from rlfeed.episodes import Mixture, load
from rlfeed.errors import ConfigError
from rlfeed.sampling.feed import Feed
from rlfeed.sampling.kinds import Sample, Transitions
from rlfeed.trainers.tensors import to_tensors, torch  # type: ignore[attr-defined]

_MOST_WORKERS = 256


class BatchDataset(torch.utils.data.IterableDataset[dict[str, Any]]):
    """Dicts of tensors, an epoch an iteration. Iterate it directly, or in `DataLoader(dataset, batch_size=None)`.

    The batches and their order are the same with any number of DataLoader workers. Other keywords are those of
    `Episodes.batches`. Under DDP, make it after the process group, on every rank.
    """

    def __init__(
        self,
        source: Any,
        batch_size: int,
        sample: Sample = Transitions(),
        *,
        seed: int | None = None,
        device: torch.device | str | None = None,
        **options: Any,
    ) -> None:
        if "world_size" not in options:
            options["rank"], options["world_size"] = _place_in_group()
            seed = _shared_seed(options["world_size"]) if seed is None else seed
        episodes = source if isinstance(source, Mixture) else load(source)
        self.feed: Feed = episodes.batches(
            batch_size, sample, seed=torch.initial_seed() if seed is None else seed, **options
        )
        self.feed.schedule = replace(self.feed.schedule, repeat_to_fill=True)  # an idle rank would hang the others
        self.device = None if device is None else torch.device(device)
        # Workers are copies, so the epoch that each has reached is kept where all of them can see it.
        self._epochs = torch.zeros(_MOST_WORKERS, dtype=torch.int64).share_memory_()  # type: ignore[no-untyped-call]
        self._resumes = self._has_started = False
        self._loaded_by = 0

    def __len__(self) -> int:
        return len(self.feed)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        worker = torch.utils.data.get_worker_info()
        number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        if worker and self.device is not None and self.device.type != "cpu":
            raise ConfigError("`device` needs `num_workers=0`. Batches are gathered in the background even so.")
        if worker:
            self.feed.prefetch_bytes = 0
        # A state that was loaded before the workers were made is one for them all, and for one epoch.
        resumes = self._resumes and self._epochs[number] == self.feed.state_dict()["first_epoch"]
        if not resumes:
            self.feed.seek(int(self._epochs[number]))
        if not (resumes and self._loaded_by == os.getpid()):
            self.feed.skip(number)
        self._has_started = True
        if worker:
            self._claim_epoch(number, workers)
            return self._batches(workers)
        return self._own_batches()

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next iteration. Without this, each iteration takes the next one."""
        self._epochs[:] = epoch

    def state_dict(self) -> dict[str, Any]:
        """With DataLoader workers, use torchdata's StatefulDataLoader, which asks each of them."""
        if self._epochs.any() and not (self._has_started or self._resumes) and not torch.utils.data.get_worker_info():
            self.feed.seek(int(self._epochs[0]))
        return self.feed.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.feed.load_state_dict(state)
        worker = torch.utils.data.get_worker_info()
        self._epochs[worker.id if worker else slice(None)] = state["first_epoch"]
        self._resumes, self._loaded_by = True, os.getpid()

    def _claim_epoch(self, number: int, workers: int) -> None:
        following = self.feed.state_dict()["first_epoch"] + (self.feed.schedule.epochs or 1)
        self._epochs[number : None if number == workers - 1 else number + 1] = following
        self._resumes = False

    def _own_batches(self) -> Iterator[dict[str, Any]]:
        # Claimed at the first batch: after a finished epoch, StatefulDataLoader makes an iterator and drops it unread.
        self._claim_epoch(0, 1)
        yield from self._batches(1)

    def _batches(self, workers: int) -> Iterator[dict[str, Any]]:
        for batch in self.feed:
            self.feed.skip(workers - 1)
            yield to_tensors(batch, self.device)


def _place_in_group() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def _shared_seed(world_size: int) -> int:
    """Rank 0's seed. With no process group to ask through, 0."""
    seeds = [torch.initial_seed()]
    if world_size > 1 and not torch.distributed.is_initialized():
        return 0
    if world_size > 1:
        torch.distributed.broadcast_object_list(seeds)
    return seeds[0]
