"""What RLlib's old API stack expects of a reader's batches. Imported only on an RLlib worker."""

from __future__ import annotations

from typing import Any

import numpy as np
from ray.rllib.models import ModelCatalog
from ray.rllib.offline.json_reader import postprocess_actions
from ray.rllib.policy.sample_batch import DEFAULT_POLICY_ID, MultiAgentBatch, SampleBatch, concat_samples
from ray.rllib.utils.spaces.space_utils import flatten_to_single_ndarray

from rlfeed.batch import Batch, slice_rows, unbatch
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
    name, policy = policy_of(ioctx.worker, recorded_as)
    columns = dict(batch.items())
    for column in {"obs", "new_obs"} & columns.keys():
        columns[column] = _preprocessed(columns[column], policy, ioctx.worker)
    if isinstance(columns["actions"], np.ndarray) and policy.action_space.shape is not None:
        columns["actions"] = columns["actions"].reshape(len(batch), *policy.action_space.shape)
    return _finished(columns, name, policy, ioctx)


def _finished(columns: dict[str, Any], name: str, policy: Any, ioctx: Any) -> SampleBatch:
    batch = SampleBatch(columns)
    postprocess_actions(MultiAgentBatch({name: batch}, batch.count), ioctx)
    if not ioctx.config.get("_disable_action_flattening") and not isinstance(batch["actions"], np.ndarray):
        batch["actions"] = np.stack([flatten_to_single_ndarray(action) for action in unbatch(batch["actions"])])
    if not ioctx.config.get("postprocess_inputs"):
        return batch
    columns = dict(batch.items())
    # By `t` too, since two records of one episode may stand side by side and not follow each other.
    starts = np.flatnonzero(changes(columns["eps_id"], columns["t"] - np.arange(batch.count))).tolist()
    pieces = (SampleBatch(slice_rows(columns, slice(a, b))) for a, b in zip(starts, [*starts[1:], None], strict=True))
    return concat_samples([policy.postprocess_trajectory(piece) for piece in pieces])


def _preprocessed(obs: Any, policy: Any, worker: Any) -> Any:
    """RLlib records observations after its preprocessor, and other tools before. The shape tells which."""
    space = getattr(policy.observation_space, "original_space", policy.observation_space)
    is_done = isinstance(obs, np.ndarray) and obs.shape[1:] == policy.observation_space.shape
    if is_done or not worker.preprocessing_enabled:
        return obs
    preprocessor = ModelCatalog.get_preprocessor_for_space(space, policy.config.get("model"), include_multi_binary=False)
    is_choice = space.shape == () and obs.ndim > 1
    return np.stack([preprocessor.transform(row) for row in unbatch(obs[:, 0] if is_choice else obs)])
