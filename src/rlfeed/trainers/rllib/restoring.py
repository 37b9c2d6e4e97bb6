"""What an Algorithm needs so that a restored checkpoint goes on from its place in the data."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

_COUNTER = "rlfeed_records_read"


class Restoring:
    """Mixed into the config's callbacks class. On the new stack the place itself is in `FedLearner`'s state."""

    def on_algorithm_init(self, *, algorithm: Any, **kwargs: Any) -> None:
        if not algorithm.config.enable_rl_module_and_learner:
            algorithm.training_step = _keeping_places(algorithm, algorithm.training_step)
        elif algorithm.env_runner_group is None:
            algorithm.restore_from_path = _without_env_runners(algorithm, algorithm.restore_from_path)
            algorithm.set_state = _without_env_runners(algorithm, algorithm.set_state)
        super().on_algorithm_init(algorithm=algorithm, **kwargs)  # type: ignore[misc]


class _NoEnvRunners:
    def sync_weights(self, **_: Any) -> None:
        pass

    def num_remote_env_runners(self) -> int:
        return 0

    local_env_runner = None


def _without_env_runners(algorithm: Any, restore: Callable[..., Any]) -> Callable[..., Any]:
    """Ray 2.61 restores BC, MARWIL and IQL as if they had env runners, and fails. Give it an empty group meanwhile."""

    @functools.wraps(restore)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        before, algorithm.env_runner_group = algorithm.env_runner_group, _NoEnvRunners()
        try:
            return restore(*args, **kwargs)
        finally:
            algorithm.env_runner_group = before

    return wrapper


def _keeping_places(algorithm: Any, step: Callable[[], Any]) -> Callable[[], Any]:
    """Keeps each reader's place in the algorithm's counters, which the old stack's checkpoints save."""
    known: dict[str, int] = {}

    # No callback runs after every kind of restore, so look for one before each step.
    @functools.wraps(step)
    def training_step() -> Any:
        nonlocal known
        saved = {name: count for name, count in algorithm._counters.items() if str(name).startswith(_COUNTER)}
        if saved != known:
            algorithm.env_runner_group.foreach_env_runner(functools.partial(_move_readers, places=saved))
        result = step()
        known = saved | {k: v for own in algorithm.env_runner_group.foreach_env_runner(_places) for k, v in own.items()}
        algorithm._counters.update(known)
        return result

    return training_step


def _feeds(worker: Any) -> dict[str, Any]:
    return {
        f"{_COUNTER}:{worker.worker_index}:{policy}": feed for policy, feed in worker.input_reader.child.feeds.items()
    }


def _places(worker: Any) -> dict[str, int]:
    return {name: feed.position for name, feed in _feeds(worker).items()}


def _move_readers(worker: Any, places: dict[str, int]) -> None:
    for name, feed in _feeds(worker).items():
        feed.position = places.get(name, 0)
