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
        rank, world_size = _place_in_group()
        world_size = options.setdefault("world_size", world_size)
        options.setdefault("rank", 0 if world_size == 1 else rank)
        episodes = source if isinstance(source, Mixture) else load(source)
        self.feed: Feed = episodes.batches(
            batch_size, sample, seed=_shared_seed(world_size) if seed is None else seed, **options
        )
        self.feed.schedule = replace(self.feed.schedule, repeat_to_fill=True)  # an idle rank would hang the others
        self.device = None if device is None else torch.device(device)
        # Workers are copies, so each one's next epoch, and whether it is at work, are kept where all can see them.
        self._shared = torch.zeros(2, _MOST_WORKERS, dtype=torch.int64).share_memory_()  # type: ignore[no-untyped-call]
        self._own_epoch: int | None = None
        """The next epoch as this process last set it. If it is still that, `feed` holds the place."""
        self._resumes, self._loaded_by = False, 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._shared.share_memory_()  # a copy's is private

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
        resumes = self._resumes and self._epochs[number] == self._own_epoch
        goes_on = not worker and self.feed.schedule.epochs is None and self._epochs[0] == self._own_epoch
        if not (resumes or goes_on):
            self.feed.seek(int(self._epochs[number]))
        if not (resumes and self._loaded_by == os.getpid()):
            self.feed.skip(number)
        if worker:
            self._claim_epoch(number, workers)
            return self._workers_batches(number, workers)
        return self._own_batches()

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next iteration. Without this, each iteration takes the next one."""
        self._epochs[:] = epoch
        if not (self._resumes and epoch == self._own_epoch):
            self._own_epoch, self._resumes = None, False

    def state_dict(self) -> dict[str, Any]:
        """With DataLoader workers, use torchdata's StatefulDataLoader, which asks each of them."""
        if worker := torch.utils.data.get_worker_info():
            return self.feed.state_dict() | ({"global_batch": self._global_batch} if worker.num_workers > 1 else {})
        if self._shared[1].any():
            raise ConfigError(
                "In mid-epoch only the DataLoader's workers know the place in the data. "
                "Use `num_workers=0`, or the state of torchdata's StatefulDataLoader."
            )
        if self._epochs[0] != self._own_epoch:
            self.feed.seek(int(self._epochs[0]))
        return self.feed.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("global_batch", self._global_batch) != self._global_batch:
            raise ConfigError(
                f"Several DataLoader workers saved this state, each its own place, so it needs `batch_size` x "
                f"`world_size` = {state['global_batch']} again. A state saved with `num_workers=0` takes any."
            )
        self.feed.load_state_dict(state)
        worker = torch.utils.data.get_worker_info()
        self._epochs[worker.id if worker else slice(None)] = self._own_epoch = state["first_epoch"]
        self._resumes, self._loaded_by = True, os.getpid()

    @property
    def _epochs(self) -> Any:
        return self._shared[0]

    @property
    def _global_batch(self) -> int:
        return self.feed.schedule.batch_size * self.feed.schedule.world_size

    def _claim_epoch(self, number: int, workers: int) -> None:
        self._own_epoch = self.feed.state_dict()["first_epoch"] + (self.feed.schedule.epochs or 1)
        self._epochs[number : None if number == workers - 1 else number + 1] = self._own_epoch
        self._resumes = False

    def _own_batches(self) -> Iterator[dict[str, Any]]:
        # Claimed at the first batch: after a finished epoch, StatefulDataLoader makes an iterator and drops it unread.
        self._claim_epoch(0, 1)
        yield from self._batches(1)

    def _workers_batches(self, number: int, workers: int) -> Iterator[dict[str, Any]]:
        self._shared[1, number] = 1
        try:
            yield from self._batches(workers)
        finally:
            self._shared[1, number] = 0

    def _batches(self, workers: int) -> Iterator[dict[str, Any]]:
        for batch in self.feed:
            self.feed.skip(workers - 1)
            yield to_tensors(batch, self.device)


def _place_in_group() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def _shared_seed(world_size: int) -> int:
    """Rank 0's seed. With no process group of these ranks to ask through, 0."""
    seeds = [torch.initial_seed()]
    if world_size > 1 and not (torch.distributed.is_initialized() and torch.distributed.get_world_size() == world_size):
        return 0
    if world_size > 1:
        torch.distributed.broadcast_object_list(seeds)
    return seeds[0]
