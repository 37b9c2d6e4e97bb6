"""`profile`: runs the pipeline once, with its meters on."""

from __future__ import annotations

import os
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from rlfeed.cluster.connection import choose_runner
from rlfeed.config import Config, make_config
from rlfeed.episodes import Episodes
from rlfeed.errors import ConfigError
from rlfeed.formats.loaders import find_loader
from rlfeed.ingest.build import Builder
from rlfeed.ingest.survey import data_files, survey
from rlfeed.opening import as_tables, loader_name, open_view
from rlfeed.profiles import Profile, Stage, chain
from rlfeed.sampling.kinds import Sample, Transitions
from rlfeed.sources.places import Place
from rlfeed.store.folder import Folder
from rlfeed.store.store import Store
from rlfeed.store.view import View


def profile(
    source: Any,
    batch_size: int = 256,
    sample: Sample = Transitions(),
    *,
    step_seconds: float = 0.005,
    seconds: float = 2.0,
    out: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Profile:
    """Ingest `source` afresh, unless it is a store, and feed a stand-in trainer that takes `step_seconds` a batch.

    The store is written to `out`, a new folder, or else to a temporary one in the cache.
    """
    with ExitStack() as stack:
        started = time.perf_counter()
        episodes, stages = (
            (source, []) if isinstance(source, Episodes) else _ingest(make_config(source, **settings), out, stack)
        )
        ingest_seconds = time.perf_counter() - started
        feed = episodes.select(policy=episodes.policies[0]).batches(batch_size, sample, seed=0, epochs=None)
        next(feed)
        deadline = time.perf_counter() + seconds
        while time.perf_counter() < deadline:
            if step_seconds:
                time.sleep(step_seconds)
            next(feed)
        feeding = feed.profile()
    shifted = [_renumbered(stage, len(stages)) for stage in feeding.stages]
    return replace(feeding, stages=stages + shifted, ingest_seconds=ingest_seconds if stages else None)


def _ingest(config: Config, out: str | os.PathLike[str] | None, stack: ExitStack) -> tuple[Episodes, list[Stage]]:
    found = survey(config) if config.paths else None
    if found is not None and found.store is not None:
        return Episodes(open_view(config)), []
    if out is None:
        config.cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = Folder(Place(stack.enter_context(tempfile.TemporaryDirectory(dir=config.cache))), durable=False)
    elif (folder := Folder(Place.of(out, config.storage_options))).versions():
        raise ConfigError(f"{folder.place.name} holds a store already. Profile into a new folder.")
    builder = Builder(folder, config, choose_runner(config), profile=True)
    if found is None:
        builder.from_loaded(as_tables(find_loader(config)()), loader_name(config))
    else:
        builder.from_files(*data_files(found, config))
    return Episodes(View.whole(Store.open(folder, config.cache))), chain(builder.meters)


def _renumbered(stage: Stage, by: int) -> Stage:
    parent = None if stage.parent is None else stage.parent + by
    return replace(stage, id=stage.id + by, parent=parent, children=[child + by for child in stage.children])
