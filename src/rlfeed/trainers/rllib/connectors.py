"""Runs a user's own learner connectors, which work on RLlib's episode objects."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from rlfeed.batch import nest, slice_rows, unbatch
from rlfeed.episodes import Episodes
from rlfeed.errors import ConfigError
from rlfeed.sampling.columns import Columns
from rlfeed.store.index import offsets

# These two make MARWIL's one-step targets, which true returns replace.
_REPLACED = ("AddOneTsToEpisodesAndTruncate", "GeneralAdvantageEstimation")
_NEXT_OBS = "AddNextObservationsFromEpisodesToTrainBatch"
_BUILT_IN = (
    *_REPLACED, _NEXT_OBS, "AddObservationsFromEpisodesToBatch", "AddColumnsFromEpisodesToTrainBatch",
    "AddTimeDimToBatchAndZeroPad", "AddStatesFromEpisodesToBatch", "BatchIndividualItems", "NumpyToTensor",
)  # fmt: skip


def custom_pipeline(config: Any, device: Any) -> Any:
    """The config's learner pipeline, or None if it has only RLlib's default connectors."""
    pipeline = config.build_learner_connector(config.observation_space, config.action_space, device=device)
    names = [type(connector).__name__ for connector in pipeline.connectors]
    if set(names) <= set(_BUILT_IN):
        return None
    for name in set(names) & set(_REPLACED):
        pipeline.remove(name)
    return pipeline


class ConnectorRun:
    """Each sample becomes an episode chunk, with the lookback that the config asks for."""

    def __init__(
        self, pipeline: Any, episodes: Episodes, learner: Any, scale: Callable[[Any, tuple[int, ...]], Any]
    ) -> None:
        view = episodes.view
        self._pipeline, self._module, self._scale = pipeline, learner.module, scale
        self._lookback, self._columns = learner.config.episode_lookback_horizon, Columns(view)
        self._names = ["obs", "actions", "new_obs", *(["rewards"] if view.has_rewards else [])]
        self._columns.open(self._names)
        self._by_number, self._numbers = np.argsort(view.numbers), np.sort(view.numbers)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        output = self._pipeline(
            rl_module=self._module, batch={}, episodes=self._chunks(batch), shared_data={}, metrics=None
        )
        columns: dict[str, Any] = output[DEFAULT_MODULE_ID]
        if "value_targets" in batch:
            given, made = (
                batch["rewards"].sum(axis=tuple(range(1, batch["rewards"].ndim))),
                columns["rewards"].cpu().numpy(),
            )
            if not np.allclose(given, made.reshape(len(given), -1).sum(axis=1), rtol=1e-4, atol=1e-5):
                raise ConfigError(
                    "A learner connector changes the rewards, so MARWIL's returns would not be their sum. "
                    "Change them in the data instead, with a loader function."
                )
        return columns

    def _chunks(self, batch: dict[str, Any]) -> list[SingleAgentEpisode]:
        names = [
            name for name in ("eps_id", "t", "mask", "terminateds", "truncateds", "value_targets") if name in batch
        ]
        samples = {name: batch[name].reshape(len(batch[name]), -1) for name in names}
        lengths = samples["mask"].sum(axis=1) if "mask" in samples else np.ones(len(samples["t"]), int)
        t, back = samples["t"][:, 0], np.minimum(samples["t"][:, 0], self._lookback)
        positions = self._by_number[np.searchsorted(self._numbers, samples["eps_id"][:, 0])]
        steps = nest(self._columns.stretches(self._names, positions, t - back, lengths + back))
        bounds = offsets(lengths + back).tolist()
        steps["actions"] = self._scale(steps["actions"], (bounds[-1],))
        steps["rewards"] = steps.get("rewards", np.zeros(bounds[-1])).astype(np.float32)
        chunks = []
        for row, (start, stop) in enumerate(itertools.pairwise(bounds)):
            own, lookback = slice_rows(steps, slice(start, stop)), int(back[row])
            extras = {}
            if "value_targets" in samples:
                extras["value_targets"] = [np.float32(0)] * lookback + list(
                    samples["value_targets"][row, : lengths[row]]
                )
            chunk = SingleAgentEpisode(
                observations=[*unbatch(own["obs"]), *unbatch(slice_rows(own["new_obs"], slice(-1, None)))],
                actions=list(unbatch(own["actions"])),
                rewards=list(own["rewards"]),
                extra_model_outputs=extras,
                terminated=bool(samples["terminateds"][row].any()),
                truncated=bool(samples["truncateds"][row].any()),
                t_started=int(t[row]),
                len_lookback_buffer=lookback,
            )
            chunks.append(chunk.to_numpy())
        return chunks
