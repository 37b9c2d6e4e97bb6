"""An OfflineData for RLlib's new API stack. Each learner reads the store itself."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import ray
from gymnasium.spaces import Box
from ray.rllib.algorithms.cql import CQLConfig
from ray.rllib.algorithms.marwil import MARWILConfig
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.offline.offline_data import OfflineData
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

from rlfeed.episodes import Episodes
from rlfeed.errors import ConfigError
from rlfeed.trainers.rllib.batches import LearnerBatches, needed_columns
from rlfeed.trainers.rllib.source import KEY
from rlfeed.trainers.rllib.spaces import check_environment, check_fit, check_values


def check_settings(config: Any, episodes: Episodes) -> None:
    if not isinstance(config, MARWILConfig | CQLConfig):
        raise ConfigError(
            f"On the new API stack, BC, MARWIL, CQL and IQL train offline, and {type(config).__name__} doesn't."
        )
    if not issubclass(config.learner_class, FedLearner):
        raise ConfigError("The learner class was chosen after `with_data`. Call `with_data` last.")
    if len(episodes.policies) > 1 or config.is_multi_agent:
        raise ConfigError("The new API stack trains one policy offline. Choose one with `policy=`.")
    if "new_obs" in needed_columns(config) and getattr(config, "n_step", 1) != 1:
        raise ConfigError(
            f"`n_step={config.n_step}` would train on wrong targets: the loss discounts by gamma once. Use 1."
        )
    if "new_obs" in needed_columns(config) and not isinstance(config.action_space, Box):
        raise ConfigError(f"RLlib's CQL and IQL take continuous actions only, not {config.action_space}.")
    if "new_obs" in needed_columns(config) and not config.action_space.is_bounded():
        raise ConfigError(
            "RLlib's CQL and IQL policies act within bounds, and neither the data nor the config has any. "
            "Give `.environment(action_space=Box(low, high, shape))`."
        )
    if config.offline_evaluation_interval and not config.evaluation_config:
        raise ConfigError("RLlib reads offline evaluation data itself. Give it an `input_` in `evaluation_config`.")
    if len(needed_columns(config)) > 2 and not episodes.view.has_rewards:
        raise ConfigError(f"{type(config).__name__} needs rewards, and the data has none. Only BC trains without.")
    check_fit(episodes, "obs", config.observation_space, allow_flat=True)
    check_fit(episodes, "actions", config.action_space)


class FeedData(OfflineData):  # type: ignore[misc]
    def __init__(self, config: Any) -> None:
        # The base class would start a Ray Data pipeline.
        self.config = config
        self.iter_batches_kwargs: dict[str, Any] = {}
        self.learner_handles: list[Any] = []
        self._episodes = config.input_config[KEY].load()
        check_environment(config, config.input_config[KEY].environment)
        check_settings(config, self._episodes)
        check_values(self._episodes, needed_columns(config), config.observation_space, config.action_space)
        self._sent = ray.put(self._episodes) if config.num_learners else self._episodes

    def sample(self, num_samples: int, return_iterator: bool = False, num_shards: int = 1, **_: Any) -> Any:
        shares = [_Share(self._sent, rank, max(1, num_shards)) for rank in range(max(1, num_shards))]
        if return_iterator or isinstance(self.config, CQLConfig):
            return shares
        columns = next(self.learner_handles[0].batches_of(shares[0], num_samples))
        return MultiAgentBatch({DEFAULT_MODULE_ID: SampleBatch(columns)}, len(columns["terminateds"]))


@dataclass
class _Share:
    """What RLlib takes for a data iterator. The learner that receives it puts itself into `learner`."""

    episodes: Any
    rank: int
    world_size: int
    learner: Any = None

    def iter_torch_batches(self, *, batch_size: int, **_: Any) -> Iterator[dict[str, Any]]:
        for columns in self.learner.batches_of(self, batch_size):
            yield {f"{DEFAULT_MODULE_ID}/{name}": values for name, values in columns.items()}


class FedLearner:
    """Mixed into the config's learner class, so that its place in the data is part of its state."""

    _batches: LearnerBatches | None = None
    _feed_state: dict[str, Any] | None = None

    def batches_of(self, share: _Share, batch_size: int) -> LearnerBatches:
        if self._batches is None:
            episodes = share.episodes if isinstance(share.episodes, Episodes) else ray.get(share.episodes)
            batches = LearnerBatches(episodes, self, batch_size, share.rank, share.world_size)
            if self._feed_state:
                batches.feed.load_state_dict(self._feed_state)
            self._batches = batches
        return self._batches

    def update(self, *args: Any, **kwargs: Any) -> Any:
        for share in kwargs.get("data_iterators") or getattr(kwargs.get("training_data"), "data_iterators", None) or ():
            share.learner = self
        return super().update(*args, **kwargs)  # type: ignore[misc]

    def get_state(self, components: Any = None, **kwargs: Any) -> dict[str, Any]:
        state: dict[str, Any] = super().get_state(components, **kwargs)  # type: ignore[misc]
        if components is None:
            state[KEY] = self._batches.feed.state_dict() if self._batches else self._feed_state
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)  # type: ignore[misc]
        self._feed_state = state.get(KEY) or self._feed_state
        if self._batches and state.get(KEY):
            self._batches.feed.load_state_dict(state[KEY])
