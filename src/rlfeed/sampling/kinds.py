"""The kinds of sample, as users name them. `shapes.py` says which steps each one reads."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from rlfeed.errors import ConfigError
from rlfeed.sampling.schedule import settle_counts


@dataclass(frozen=True)
class Transitions:
    """One step, or `n_step` steps folded into one.

    `rewards` is then the discounted sum up to the episode's end. `new_obs` and the flags are those of the
    last step taken, and `discounts` is gamma to the number of steps taken. With `frame_stack` k, `obs` and
    `new_obs` are [B, k, ...], oldest first. Before an episode's start stands its first frame, or zeros.
    """

    n_step: int = 1
    gamma: float = 0.99
    frame_stack: int = 1
    frame_padding: Literal["repeat", "zero"] = "repeat"

    def __post_init__(self) -> None:
        settle_counts(self, "n_step", "frame_stack")
        _check_gamma(self.gamma)
        _check_choice("frame_padding", self.frame_padding, ("repeat", "zero"))


@dataclass(frozen=True)
class Windows:
    """[B, length, ...] consecutive steps of one episode, with a `mask` that is true for the real ones.

    With `pad="right"` a window starts at every `stride`-th step, with "left" one ends there (counted from
    the episode's end), and with None only whole windows are made. Padding is zeros.
    """

    length: int
    pad: Literal["right", "left"] | None = "right"
    stride: int = 1
    gamma: float = 0.99

    def __post_init__(self) -> None:
        settle_counts(self, "length", "stride")
        _check_gamma(self.gamma)
        _check_choice("pad", self.pad, ("right", "left", None))


@dataclass(frozen=True, kw_only=True)
class Goals(Transitions):
    """Transitions with `goals`: an observation from the current step, a later one, or anywhere in the data.

    The three shares are scaled to sum to 1. A later goal is uniform over the rest of the episode, or
    geometric in `gamma` and stopped at its end. `goal_distances` counts the steps to the goal, and is -1
    for one that is not ahead in the same episode.
    """

    current: float = 0.2
    future: float = 0.5
    anywhere: float = 0.3
    distribution: Literal["uniform", "geometric"] = "uniform"

    def __post_init__(self) -> None:
        super().__post_init__()
        shares = (self.current, self.future, self.anywhere)
        if min(shares) < 0 or not 0 < sum(shares) < math.inf:
            raise ConfigError(f"The shares of goals can't be negative or all zero: {shares}.")
        _check_choice("distribution", self.distribution, ("uniform", "geometric"))
        if self.distribution == "geometric" and not 0 < self.gamma < 1:
            raise ConfigError(f"Geometric goals need a `gamma` strictly between 0 and 1, not {self.gamma}.")


@dataclass(frozen=True)
class Blocks:
    """A `shuffle` for stores larger than memory: it reads about `window_bytes` at a time, in blocks."""

    block_bytes: int = 2**19
    window_bytes: int = 2**28

    def __post_init__(self) -> None:
        settle_counts(self, "block_bytes", "window_bytes")


Sample = Transitions | Windows


def _check_gamma(gamma: float) -> None:
    if not 0 <= gamma <= 1:
        raise ConfigError(f"`gamma` must be from 0 to 1, not {gamma!r}.")


def _check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ConfigError(f"`{name}` must be one of {choices}, not {value!r}.")
