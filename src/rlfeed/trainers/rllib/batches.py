"""Batches in the form that the losses of BC, MARWIL, CQL and IQL take."""

from __future__ import annotations

import time
from typing import Any

import numpy as np
from gymnasium import spaces
from ray.rllib.algorithms.cql import CQLConfig
from ray.rllib.algorithms.iql import IQLConfig
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.utils.spaces.space_utils import get_base_struct_from_space

from rlfeed.batch import Array, map_leaves
from rlfeed.episodes import Episodes
from rlfeed.errors import ConfigError
from rlfeed.rllib_batches import scaled_actions
from rlfeed.sampling.kinds import Transitions, Windows
from rlfeed.trainers.rllib.connectors import ConnectorRun, custom_pipeline
from rlfeed.trainers.rllib.source import KEY
from rlfeed.trainers.rllib.spaces import check_fit
from rlfeed.trainers.tensors import to_tensors

RETURNS = "discounted_returns_to_go"


def needed_columns(config: Any) -> list[str]:
    if isinstance(config, CQLConfig | IQLConfig):
        return ["obs", "actions", "rewards", "new_obs"]
    return ["obs", "actions", "rewards", RETURNS] if config.beta else ["obs", "actions"]


class LearnerBatches:
    """An endless iterator of one learner's batches, as dicts of tensors on its device."""

    def __init__(self, episodes: Episodes, learner: Any, batch_size: int, rank: int, world_size: int) -> None:
        config, data = learner.config, learner.config.input_config[KEY]
        self._config, self._device, self._module = config, learner.device, learner.module[DEFAULT_MODULE_ID].unwrapped()
        self._actions = get_base_struct_from_space(config.action_space)
        self._obs = get_base_struct_from_space(self._module.observation_space)
        # RLlib's own encoders don't convert images. A user's may do so on its device, which is cheaper.
        self._takes_bytes = not type(self._module).__module__.startswith("ray.rllib.algorithms")
        columns, sample = [*needed_columns(config), "terminateds", "truncateds"], Transitions(gamma=config.gamma)
        self._is_recurrent = self._module.is_stateful()
        if self._is_recurrent:
            if "new_obs" in columns:
                raise ConfigError("RLlib's CQL and IQL losses take no recurrent model.")
            length = min(self._module.model_config["max_seq_len"], int(episodes.view.lengths.max()))
            sample, batch_size = Windows(length, gamma=config.gamma), max(1, batch_size // length)  # type: ignore[assignment]
        pipeline = custom_pipeline(config, self._device)
        self._connectors = pipeline and ConnectorRun(pipeline, episodes, learner, self._scaled)
        if self._connectors:
            columns += ["eps_id", "t"]
        else:
            check_fit(episodes, "obs", self._module.observation_space)
        place = {"rank": rank, "world_size": world_size, "seed": data.seed(config)}
        self.feed = episodes.batches(batch_size, sample, columns=columns, epochs=None, **place, **data.options)
        self.seconds = 0.0
        """Spent making batches."""

    def __iter__(self) -> LearnerBatches:
        return self

    def __next__(self) -> dict[str, Any]:
        started, batch = time.perf_counter(), next(self.feed)
        if RETURNS in batch:
            batch["value_targets"] = batch.pop(RETURNS)
        tensors = self._connectors(batch) if self._connectors else self._direct(batch)
        self.seconds += time.perf_counter() - started
        return tensors

    def _direct(self, batch: dict[str, Any]) -> dict[str, Any]:
        leading = batch["terminateds"].shape
        batch["actions"] = self._scaled(batch["actions"], leading)
        for name in {"obs", "new_obs"} & batch.keys():
            batch[name] = _as_space(batch[name], self._obs, leading, self._takes_bytes)
        if "rewards" in batch:
            batch["rewards"] = batch["rewards"].astype(np.float32, copy=False)
        if self._is_recurrent:
            batch["loss_mask"] = batch.pop("mask")
            batch["seq_lens"] = batch["loss_mask"].sum(axis=1)
        tensors: dict[str, Any] = to_tensors(batch, self._device)
        if self._is_recurrent:
            initial = self._module.get_initial_state()
            tensors["state_in"] = map_leaves(
                lambda state: state.to(self._device).expand(leading[0], *state.shape), initial
            )
            tensors["next_state_in"] = tensors["state_in"]
        return tensors

    def _scaled(self, actions: Any, leading: tuple[int, ...]) -> Any:
        return scaled_actions(_as_space(actions, self._actions, leading), self._actions, self._config)


def _as_space(values: Any, struct: Any, leading: tuple[int, ...], keep_bytes: bool = False) -> Any:
    def convert(leaf: Array, space: spaces.Space[Any]) -> Array:
        is_choice = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        is_image = leaf.dtype == np.uint8 == space.dtype and len(space.shape or ()) > 1
        dtype = np.int64 if is_choice else np.uint8 if is_image and keep_bytes else np.float32
        return leaf.reshape(leading + (space.shape or ())).astype(dtype, copy=False)

    return map_leaves(convert, values, struct)
