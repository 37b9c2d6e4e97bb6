"""Seeded episode data, as a loader function would return it."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rlfeed.batch import flatten, label, map_leaves, slice_rows
from rlfeed.errors import ConfigError

Episode = dict[str, Any]
ENDINGS = ("terminated", "truncated", "unfinished")


def make_episodes(
    lengths: Sequence[int] = (5, 1, 8),
    *,
    obs: Any = (4,),
    actions: Any = (2,),
    endings: Sequence[str] = ("terminated", "truncated"),
    seed: int = 0,
) -> list[Episode]:
    """Random episodes with `obs`, `actions`, `rewards`, `new_obs` and both flags. `endings` are used in turn.

    A space is a Gymnasium space, a shape (float32), an int n (one of n choices), a (shape, dtype) pair,
    a dict of spaces, or a list of them for a tuple space.
    """
    if not set(endings) <= set(ENDINGS):
        raise ConfigError(f"An ending is one of {ENDINGS}, not {list(endings)}.")
    random, episodes = np.random.default_rng(seed), []
    for number, length in enumerate(lengths):
        states, last = _draw(obs, length + 1, random), np.arange(length) == length - 1
        ending = endings[number % len(endings)]
        episodes.append(
            {
                "obs": slice_rows(states, slice(None, -1)),
                "actions": _draw(actions, length, random),
                "rewards": random.standard_normal(length, np.float32),
                "new_obs": slice_rows(states, slice(1, None)),
                "terminateds": last & (ending == "terminated"),
                "truncateds": last & (ending == "truncated"),
            }
        )
    return episodes


def to_steps(episodes: Sequence[Mapping[str, Any]]) -> Episode:
    """Episodes laid end to end, with `eps_id` and `t`."""
    numbered = [
        {**episode, "eps_id": np.full(len(episode["terminateds"]), number), "t": np.arange(len(episode["terminateds"]))}
        for number, episode in enumerate(episodes)
    ]
    steps: Episode = map_leaves(lambda *leaves: np.concatenate(leaves), *numbered)
    return steps


def assert_same_episodes(found: Iterable[Mapping[str, Any]], expected: Iterable[Mapping[str, Any]]) -> None:
    """Raises AssertionError unless `found` has the episodes of `expected`, in order, equal in the latter's columns."""
    found, expected = list(found), list(expected)
    if len(found) != len(expected):
        raise AssertionError(f"{len(found)} episodes instead of {len(expected)}")
    for number, (episode, wanted) in enumerate(zip(found, expected, strict=True)):
        leaves = flatten(episode)
        for key, values in flatten(wanted).items():
            where = f"episode {number}, column {label(key)!r}"
            if key not in leaves or leaves[key].shape != np.shape(values):
                shape = leaves[key].shape if key in leaves else "nothing"
                raise AssertionError(f"{where}: {shape} instead of shape {np.shape(values)}")
            np.testing.assert_array_equal(leaves[key], values, err_msg=where)


def _draw(space: Any, rows: int, random: np.random.Generator) -> Any:
    if hasattr(space, "spaces"):
        space = space.spaces if isinstance(space.spaces, Mapping) else list(space.spaces)
    if isinstance(space, Mapping):
        return {name: _draw(member, rows, random) for name, member in space.items()}
    if isinstance(space, list):
        return tuple(_draw(member, rows, random) for member in space)
    if isinstance(space, int):
        return random.integers(space, size=rows)
    if hasattr(space, "sample"):
        own = copy.deepcopy(space)  # seeding the user's own space would change it
        own.seed(int(random.integers(2**31)))
        return np.stack([own.sample() for _ in range(rows)])
    shape, dtype = space if space and isinstance(space[0], tuple) else (space, np.float32)
    if np.dtype(dtype).kind == "f":
        return random.standard_normal((rows, *shape), np.float64 if dtype == np.float64 else np.float32).astype(dtype)
    return random.integers(2 if np.dtype(dtype) == bool else 128, size=(rows, *shape), dtype=dtype)
