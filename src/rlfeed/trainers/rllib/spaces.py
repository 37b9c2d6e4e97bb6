"""An environment's spaces beside the data's columns."""

from __future__ import annotations

from contextlib import closing
from typing import Any

import numpy as np
from gymnasium import spaces
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.env.env_context import EnvContext
from ray.rllib.utils.spaces.space_utils import get_base_struct_from_space

from rlfeed.batch import Key, column, flatten, label, nest
from rlfeed.episodes import Episodes
from rlfeed.errors import ConfigError, DataError


def fill_in_spaces(config: Any, episodes: Episodes) -> None:
    """An offline config has no env runners to ask, so take its spaces from the environment, or else the data."""
    if config.observation_space is not None and config.action_space is not None:
        return
    found = _environments_spaces(config) or (_space_of(episodes, "obs"), _space_of(episodes, "actions"))
    given = config.observation_space, config.action_space
    obs, actions = (ours if theirs is None else theirs for theirs, ours in zip(given, found, strict=True))
    config.environment(observation_space=obs, action_space=actions)


def environment_of(config: Any) -> Any:
    """The config's environment, or else the one that it evaluates in."""
    return config.env or (config.evaluation_config or {}).get("env", None)


def check_environment(config: Any, earlier: Any) -> None:
    """Actions are scaled by the space that `with_data` saw, and an environment would scale them back by its own."""
    spaces_now = None if environment_of(config) == earlier else _environments_spaces(config)
    if spaces_now and spaces_now[1] != config.action_space:
        raise ConfigError(
            f"The environment was chosen after `with_data`, and its actions are {spaces_now[1]}, "
            f"not {config.action_space}. Call `.environment()` first."
        )


def check_fit(episodes: Episodes, name: str, space: spaces.Space[Any], allow_flat: bool = False) -> None:
    """Raises DataError unless a column has the space's shapes, or with `allow_flat` one of its flattened forms."""
    members = flatten(get_base_struct_from_space(space))
    ours = {key: spec.shape for key, spec in column(episodes.view.schema, name).items()}
    theirs = {key: member.shape for key, member in members.items()}
    choices = [key for key, member in members.items() if isinstance(member, spaces.Discrete)]
    flat_widths = (spaces.flatdim(space), sum(int(np.prod(shape or ())) for shape in theirs.values()))
    if allow_flat and ours in [{(): (width,)} for width in flat_widths] and ours != theirs:
        return
    # Some recorders write one number as a list of one.
    if {key: () if key in choices and shape == (1,) else shape for key, shape in ours.items()} != theirs:
        raise DataError(
            f"The data's {name!r} has shape {_shapes(ours)}, but the space {space} has shape {_shapes(theirs)}."
        )
    for key in choices:
        stats, choice = episodes.stats([name]).leaves[name, *key], members[key]
        if stats.min.min() < choice.start or stats.max.max() >= choice.start + choice.n:
            span = f"{stats.min.min():g} to {stats.max.max():g}"
            raise DataError(
                f"The data's {label((name, *key))!r} runs from {span}, which doesn't fit the space {choice}."
            )


def _environments_spaces(config: Any) -> tuple[spaces.Space[Any], spaces.Space[Any]] | None:
    if (name := environment_of(config)) is None:
        return None
    settings = config.env_config if config.env else config.evaluation_config.get("env_config", config.env_config)
    with closing(Algorithm._get_env_id_and_creator(name, config)[1](EnvContext(settings, worker_index=0))) as env:
        return env.observation_space, env.action_space


def _shapes(shapes: dict[Key, Any]) -> str:
    return str(nest(shapes))


def _space_of(episodes: Episodes, name: str) -> spaces.Space[Any]:
    def leaf_space(key: Key) -> spaces.Space[Any]:
        dtype, shape = episodes.view.schema[key]
        if dtype.kind == "i" and not shape:
            return spaces.Discrete(int(episodes.stats([name]).leaves[key].max) + 1)
        return spaces.Box(*episodes.view.bounds(key), dtype=np.float32 if dtype.kind == "f" else dtype.type)

    def compose(tree: Any) -> spaces.Space[Any]:
        if isinstance(tree, dict):
            return spaces.Dict({key: compose(member) for key, member in tree.items()})
        return spaces.Tuple(map(compose, tree)) if isinstance(tree, tuple) else tree

    return compose(nest({key[1:]: leaf_space(key) for key in episodes.view.schema if key[0] == name}))
