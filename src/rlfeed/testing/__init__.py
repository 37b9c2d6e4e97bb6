"""A test kit for code that uses rlfeed, and for loader functions and formats. See docs/testing.md.

Hypothesis strategies are in `rlfeed.testing.strategies`.
"""

from rlfeed.testing.cluster import local_ray, loopback, run_on_workers
from rlfeed.testing.loaders import LoaderError, check_loader
from rlfeed.testing.makers import assert_same_episodes, make_episodes, to_steps

__all__ = [
    "LoaderError",
    "assert_same_episodes",
    "check_loader",
    "local_ray",
    "loopback",
    "make_episodes",
    "run_on_workers",
    "to_steps",
]
