"""An environment's spaces beside the data's columns."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np
from gymnasium import spaces
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.env.env_context import EnvContext
from ray.rllib.utils.spaces.space_utils import get_base_struct_from_space

from rlfeed.batch import Array, Key, column, flatten, label, named, nest
from rlfeed.episodes import Episodes
from rlfeed.errors import ConfigError, DataError, brief
from rlfeed.sampling.columns import Columns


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
    members = _members(space)
    ours = {key: spec.shape for key, spec in column(episodes.view.schema, name).items()}
    theirs = {key: member.shape for key, member in members.items()}
    flat_widths = (spaces.flatdim(space), sum(int(np.prod(shape or ())) for shape in theirs.values()))
    if allow_flat and ours in [{(): (width,)} for width in flat_widths]:
        return
    # One number is often written as a list of one, or the other way round.
    if {key: shape or (1,) for key, shape in ours.items()} != {key: shape or (1,) for key, shape in theirs.items()}:
        raise DataError(
            f"The data's {name!r} has shape {_shapes(ours)}, but the space {space} has shape {_shapes(theirs)}."
        )


def check_values(episodes: Episodes, names: Sequence[str], obs: spaces.Space[Any], actions: spaces.Space[Any]) -> None:
    """Raises DataError, with its place, for a value in these columns that would spoil or crash the training."""
    view, start = episodes.view, 0
    members = named("obs", _members(obs)) | named("actions", _members(actions))
    for key, member in members.items():
        if key[0] == "actions" and np.any(getattr(member, "start", 0)):
            raise ConfigError(f"RLlib numbers a policy's choices from 0, so it can't act in {member}.")
    for chunk in Columns(view).scan([name for name in names if name in ("obs", "actions", "rewards")]):
        for key, leaf in chunk.items():
            bad, why = _misfits(leaf.reshape(len(leaf), -1), members.get(key))
            if bad.any():
                row = int(np.flatnonzero(bad.any(axis=1))[0])
                step = view.steps(start + row, start + row + 1)
                cause = f"{label(key)!r} is {brief(leaf[row : row + 1].tolist()[0])}, {why}"
                raise DataError(cause, step.origin(0, int(step.starts[0])))
        start += len(leaf)


def _members(space: spaces.Space[Any]) -> dict[Key, Any]:
    return flatten(get_base_struct_from_space(space))


def _misfits(rows: Array, space: Any) -> tuple[Array, str]:
    if rows.dtype.kind not in "biuf":
        return np.ones(rows.shape, bool), "and RLlib trains on numbers only."
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and rows.shape[1] == np.size(space.start):
        places = rows.astype(float) - np.ravel(space.start)
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        return (places != np.floor(places)) | (places < 0) | (places >= sizes), f"which doesn't fit the space {space}."
    return ~np.isfinite(rows), "which would make the loss NaN. `rlfeed check` finds all such steps."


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
        if dtype.kind not in "biuf":
            raise DataError(f"The data's {label(key)!r} holds text or objects, and RLlib trains on numbers only.")
        has_bounds = label(key) in episodes.view.store.manifest.action_bounds
        if dtype.kind != "f" and not has_bounds and len(shape) <= (name == "actions"):
            stats = episodes.stats([name]).leaves[key]
            if name == "actions" and stats.min.min() < 0:
                raise DataError(
                    f"The data's {label(key)!r} holds negative integers, and RLlib numbers choices from 0. "
                    "Renumber them, or cast them with `dtypes: {actions: float32}` if they are amounts."
                )
            if stats.min.min() >= 0:
                sizes = stats.max.astype(int) + 1
                return spaces.Discrete(sizes.item()) if sizes.size == 1 else spaces.MultiDiscrete(sizes)
        return spaces.Box(*episodes.view.bounds(key), dtype=np.float32 if dtype.kind in "bf" else dtype.type)

    def compose(tree: Any) -> spaces.Space[Any]:
        if isinstance(tree, dict):
            return spaces.Dict({key: compose(member) for key, member in tree.items()})
        return spaces.Tuple(map(compose, tree)) if isinstance(tree, tuple) else tree

    return compose(nest({key[1:]: leaf_space(key) for key in episodes.view.schema if key[0] == name}))
