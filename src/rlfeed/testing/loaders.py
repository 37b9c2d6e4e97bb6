"""Tells the author of a loader function or a format what is wrong with it."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from typing import Any

from rlfeed.config import make_config
from rlfeed.diagnostics.checks import check
from rlfeed.episodes import Episodes, load
from rlfeed.testing.makers import assert_same_episodes

_MISALIGNED = ("foreign_successor", "broken_successor", "jump", "terminal_run", "duplicate_episode")


class LoaderError(AssertionError):
    """`problems` maps "repeatable", "aligned" or "complete" to what showed that the loader is not."""

    def __init__(self, problems: dict[str, str]) -> None:
        super().__init__("\n".join(f"Not {name}: {evidence}" for name, evidence in problems.items()))
        self.problems = problems


def check_loader(source: Any, shards: int = 3, **settings: Any) -> Episodes:
    """Raise LoaderError unless `source`, a loader function or files, loads repeatably, aligned and complete.

    Repeatable: a second load gives the same episodes. Aligned: observations, successors and flags fit
    together. Complete: reading in parallel and sharding both keep every step, once. Returns the episodes.
    """
    episodes = load(source, **settings)
    with tempfile.TemporaryDirectory() as cache:
        problems = dict(_problems(episodes, source, min(shards, len(episodes)), settings | {"cache_dir": cache}))
    if problems:
        raise LoaderError(problems)
    return episodes


def _problems(episodes: Episodes, source: Any, shards: int, settings: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if difference := _difference(load(source, **settings), episodes):
        yield "repeatable", f"a second load differs in {difference}. Seed what is random, and sort file listings."
    if findings := [finding for finding in check(episodes).findings if finding.kind in _MISALIGNED]:
        yield "aligned", " ".join(map(str, findings))
    parts = [episode for rank in range(shards) for episode in episodes.shard(rank, shards)]
    difference = _difference(parts, episodes)
    if not difference and make_config(source, **settings).paths:
        parallel = settings | {"parallelism": shards + 1, "cache_dir": f"{settings['cache_dir']}/parallel"}
        difference = _difference(load(source, **parallel), episodes)
    if difference:
        yield (
            "complete",
            f"read in parts, it differs in {difference}. Each split must read its own share, and all of it.",
        )


def _difference(found: Any, expected: Episodes) -> str | None:
    try:
        assert_same_episodes(found, expected)
    except AssertionError as error:
        return next((line for line in str(error).splitlines() if "episode" in line), str(error))
    return None
