"""`with_data`: points an RLlib config at rlfeed."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, TypeVar

from rlfeed.errors import ConfigError
from rlfeed.trainers.rllib.batches import RETURNS, needed_columns
from rlfeed.trainers.rllib.new_stack import FedLearner, FeedData, check_settings
from rlfeed.trainers.rllib.old_stack import FeedReader
from rlfeed.trainers.rllib.restoring import Restoring
from rlfeed.trainers.rllib.source import KEY, DataSource
from rlfeed.trainers.rllib.spaces import environment_of, fill_in_spaces

C = TypeVar("C")


def with_data(config: C, source: Any, *, weights: Any = None, shuffle: Any = True, **settings: Any) -> C:
    """A copy of an AlgorithmConfig that trains on `source`: anything that `load` takes, with its keywords.

    Call it after `.environment()`, `.api_stack()`, and any choice of a learner class or callbacks class.
    `weights` and `shuffle` are those of `Episodes.batches`, for the new API stack.
    """
    fed: Any = config.copy(copy_frozen=False)  # type: ignore[attr-defined]
    data = DataSource(source, settings, {"weights": weights, "shuffle": shuffle})
    episodes, data.environment = data.load(), environment_of(fed)
    if fed.enable_rl_module_and_learner:
        fill_in_spaces(fed, episodes)
        fed.offline_data(
            input_=KEY,
            offline_data_class=FeedData,
            dataset_num_iters_per_learner=fed.dataset_num_iters_per_learner or 1,
        )
        fed.learners(learner_class=_mixed(FedLearner, fed.learner_class))
        check_settings(fed, episodes)
        if RETURNS in needed_columns(fed):
            _separate_value_network(fed)
    else:
        if weights is not None or shuffle is not True:
            raise ConfigError("`weights` and `shuffle` are for the new API stack.")
        if fed.env is None:
            fill_in_spaces(fed, episodes)
        fed.offline_data(input_=f"rlfeed.trainers.rllib.{FeedReader.__name__}")
    fed.callbacks(_with_restoring(fed.callbacks_class))
    fed.input_config = {KEY: data}
    return fed  # type: ignore[no-any-return]


def _separate_value_network(config: Any) -> None:
    """True returns are large, and in shared layers their loss drowns the policy's: CartPole is then never learnt."""
    model = config._model_config
    config._model_config = (
        {"vf_share_layers": False} | model if isinstance(model, dict) else replace(model, vf_share_layers=False)
    )


def _with_restoring(callbacks: type | list[type]) -> Any:
    if isinstance(callbacks, list):
        return [_mixed(Restoring, callbacks[0]), *callbacks[1:]]
    return _mixed(Restoring, callbacks)


def _mixed(mixin: type, base: type) -> type:
    return base if issubclass(base, mixin) else type(base.__name__, (mixin, base), {"__module__": __name__})
