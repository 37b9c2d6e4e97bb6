"""An InputReader for RLlib's old API stack."""

from __future__ import annotations

from typing import Any

from ray.rllib.offline import InputReader
from ray.rllib.policy.sample_batch import DEFAULT_POLICY_ID, MultiAgentBatch, SampleBatch

from rlfeed.episodes import Episodes
from rlfeed.errors import ConfigError
from rlfeed.reader import worker_batch_size
from rlfeed.rllib_batches import for_worker, policy_of
from rlfeed.sampling.order import derive
from rlfeed.sampling.records import RecordFeed
from rlfeed.trainers.rllib.source import KEY, DataSource
from rlfeed.trainers.rllib.spaces import check_environment, check_fit, check_values


class FeedReader(InputReader):  # type: ignore[misc]
    """Reads this worker's shard. Usable by class path: `input_="rlfeed.trainers.rllib.FeedReader"`.

    The settings are then in `input_config`, with the keys of rlfeed's config.
    """

    def __init__(self, ioctx: Any) -> None:
        self._ioctx, config = ioctx, ioctx.config
        data = ioctx.input_config.get(KEY) or DataSource(ioctx.input_config, {})
        if KEY in ioctx.input_config and config.action_space is not None:
            check_environment(config, data.environment)
        workers = config.get("num_env_runners", 0) if ioctx.worker is None else ioctx.worker.num_workers
        self.feeds: dict[str, RecordFeed] = {}
        episodes = data.load()
        for policy in episodes.policies:
            own = episodes.select(policy=policy)
            if ioctx.worker_index or not workers:
                shard = own.shard(max(0, ioctx.worker_index - 1), workers or 1)
                if ioctx.worker is not None:
                    self._check(shard, policy_of(ioctx.worker, policy)[1])
                # With `postprocess_inputs`, whole episodes: a return that stops at a line's end is no return.
                self.feeds[policy] = RecordFeed(
                    shard.view,
                    own.view.all_columns(complete=True),
                    worker_batch_size(ioctx),
                    derive(data.seed(config), ioctx.worker_index),
                    by_episode=bool(config.get("postprocess_inputs")),
                )
        self._is_multi_agent = len(episodes.policies) > 1 or config.is_multi_agent

    def next(self) -> SampleBatch | MultiAgentBatch:
        if not self.feeds:
            raise ConfigError("With remote env runners, the local worker has no shard and reads nothing.")
        worker, batches = self._ioctx.worker, {}
        for policy, feed in self.feeds.items():
            if worker is None:
                batches[policy] = SampleBatch(dict(feed.next().items()))
            else:
                batches[policy_of(worker, policy)[0]] = for_worker(feed.next(), self._ioctx, policy)
        if self._is_multi_agent:
            return MultiAgentBatch(batches, max(batch.count for batch in batches.values()))
        return batches.get(DEFAULT_POLICY_ID) or next(iter(batches.values()))

    def _check(self, episodes: Episodes, policy: Any) -> None:
        if len(episodes.view.store.policies[0]) > 1 and len(self._ioctx.worker.policy_map) == 1 and self.feeds:
            raise ConfigError("The data has several policies and the config has one. Choose with `policy=`.")
        space = getattr(policy.observation_space, "original_space", policy.observation_space)
        check_fit(episodes, "obs", space, allow_flat=True)
        check_fit(episodes, "actions", policy.action_space, allow_flat=policy.action_space.shape is None)
        uses_rewards = episodes.view.has_rewards and self._ioctx.config.get("beta", 1)
        check_values(episodes, ["obs", "actions", *["rewards"] * bool(uses_rewards)], space, policy.action_space)
