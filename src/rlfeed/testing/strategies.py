"""Hypothesis strategies for episodes with awkward lengths, endings and spaces."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rlfeed.errors import require
from rlfeed.testing.makers import ENDINGS, Episode, make_episodes

if TYPE_CHECKING:
    from hypothesis import strategies as st
else:
    st = require("hypothesis.strategies", "testing")

SPACES = ((3,), (1,), ((2, 2), np.float64), {"pos": (2,), "inner": {"grid": ((2, 3), np.uint8)}}, [5, (2,)])
"""Wide enough in value that no two observations are equal by chance."""


def lengths(max_episodes: int = 6, max_length: int = 12) -> st.SearchStrategy[list[int]]:
    """Episode lengths, with many of one and two steps."""
    return st.lists(st.integers(1, 2) | st.integers(1, max_length), min_size=1, max_size=max_episodes)


def episodes(
    max_episodes: int = 6,
    max_length: int = 12,
    obs: Sequence[Any] = SPACES,
    actions: Sequence[Any] = ((2,), 3),
    endings: Sequence[str] = ENDINGS,
) -> st.SearchStrategy[list[Episode]]:
    """Lists of episodes as `make_episodes` gives them, each list with one of the given spaces."""
    return st.builds(
        make_episodes,
        lengths(max_episodes, max_length),
        obs=st.sampled_from(obs),
        actions=st.sampled_from(actions),
        endings=st.lists(st.sampled_from(endings), min_size=1, max_size=max_episodes),
        seed=st.integers(0, 2**32),
    )
