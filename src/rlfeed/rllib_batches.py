"""What RLlib expects of offline batches. Imported only where RLlib is running."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from ray.rllib.models import ModelCatalog
from ray.rllib.policy.sample_batch import DEFAULT_POLICY_ID, SampleBatch, concat_samples
from ray.rllib.utils.spaces.space_utils import clip_action, flatten_to_single_ndarray

from rlfeed.batch import Array, Batch, map_leaves, slice_rows, unbatch
from rlfeed.errors import ConfigError
from rlfeed.store.index import changes


def policy_of(worker: Any, name: str) -> tuple[str, Any]:
    """The worker's policy for data that was recorded under this name."""
    names = list(worker.policy_map.keys())
    if name not in names and len(names) > 1:
        raise ConfigError(f"The data is of policy {name!r}, but the config has only {', '.join(names)}.")
    name = name if name in names else names[0]
    return name, worker.policy_map[name]


def for_worker(batch: Batch, ioctx: Any, recorded_as: str = DEFAULT_POLICY_ID) -> SampleBatch:
    """Preprocessed, with its actions clipped and scaled, and postprocessed: all as the config says."""
    policy = policy_of(ioctx.worker, recorded_as)[1]
    columns = map_leaves(lambda leaf: leaf.view(np.int64) if leaf.dtype.kind in "Mm" else leaf, batch)
    for column in {"obs", "new_obs"} & columns.keys():
        columns[column] = _preprocessed(columns[column], policy, ioctx.worker)
    if isinstance(columns["actions"], np.ndarray) and policy.action_space.shape is not None:
        columns["actions"] = columns["actions"].reshape(len(batch), *policy.action_space.shape)
        if isinstance(policy.action_space, Discrete | MultiDiscrete):
            columns["actions"] = columns["actions"].astype(np.int64, copy=False)
    columns["actions"] = scaled_actions(columns["actions"], policy.action_space_struct, ioctx.config)
    if not ioctx.config.get("_disable_action_flattening") and not isinstance(columns["actions"], np.ndarray):
        columns["actions"] = np.stack([flatten_to_single_ndarray(action) for action in unbatch(columns["actions"])])
    if not ioctx.config.get("postprocess_inputs"):
        return SampleBatch(columns)
    # By `t` too, since two records of one episode may stand side by side and not follow each other.
    starts = np.flatnonzero(changes(columns["eps_id"], columns["t"] - np.arange(len(batch)))).tolist()
    pieces = (SampleBatch(slice_rows(columns, slice(a, b))) for a, b in zip(starts, [*starts[1:], None], strict=True))
    return concat_samples([policy.postprocess_trajectory(piece) for piece in pieces])


def scaled_actions(actions: Any, struct: Any, config: Any) -> Any:
    """Into the policy's range: the inverse of what an env runner does to a policy's outputs."""
    normalizes = config.get("normalize_actions")
    if (normalizes and config.get("actions_in_input_normalized")) or not (normalizes or config.get("clip_actions")):
        return actions
    if isinstance(actions, np.ndarray) and isinstance(struct, dict | tuple):
        raise ConfigError(
            "These actions were recorded flattened, so they can't be scaled to their nested space. "
            "If they are the policy's own outputs, set `actions_in_input_normalized=True`."
        )
    actions = clip_action(actions, struct) if config.get("clip_actions") else actions
    return map_leaves(_squashed, actions, struct) if normalizes else actions


def _squashed(actions: Array, space: Any) -> Array:
    """RLlib's `normalize_action` gives NaN for an unbounded or a fixed dimension, and doesn't shift integers."""
    if not isinstance(space, Box) or not space.is_bounded():
        return actions
    if np.dtype(space.dtype).kind in "iu":
        return np.asarray(actions - space.low)
    return np.asarray((actions - space.low) * 2 / np.where(space.high > space.low, space.high - space.low, 1) - 1)


def _preprocessed(obs: Any, policy: Any, worker: Any) -> Any:
    """RLlib records observations after its preprocessor, and other tools before. The shape tells which."""
    space = getattr(policy.observation_space, "original_space", policy.observation_space)
    if isinstance(obs, np.ndarray) and space.shape is not None and obs[0].size == np.prod(space.shape) == 1:
        obs = obs.reshape(len(obs), *space.shape)
    is_done = isinstance(obs, np.ndarray) and obs.shape[1:] == policy.observation_space.shape
    if is_done or not worker.preprocessing_enabled:
        return obs
    preprocessor = ModelCatalog.get_preprocessor_for_space(
        space, policy.config.get("model"), include_multi_binary=False
    )
    return np.stack([preprocessor.transform(row) for row in unbatch(obs)])
