"""Stores in the cache, for sources that the user gave no folder for."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from typing import Any

import orjson

from rlfeed.config import Config
from rlfeed.errors import StoreError
from rlfeed.ingest.build import Builder
from rlfeed.ingest.runners import LocalRunner, Runner
from rlfeed.ingest.survey import Survey, data_files
from rlfeed.sources.places import Place
from rlfeed.store.cache import CacheEntry
from rlfeed.store.folder import Folder
from rlfeed.store.manifest import digest, manifest_name
from rlfeed.store.store import Store

DECODING_VERSION = 1
"""Raise it with any change that makes the same files give other episodes."""


def store_of_files(found: Survey, config: Config, runner: Callable[[], Runner]) -> Store:
    files = [
        (entry.rank, entry.named, [(f.name, f.size, f.stamp, f.partition) for f in entry.files])
        for entry in found.listings
    ]
    key = digest(orjson.dumps([DECODING_VERSION, config.recipe, files], option=orjson.OPT_SORT_KEYS))
    entry = CacheEntry(config.cache, key, ", ".join(listing.path for listing in found.listings[:3]))
    folder = Folder(Place(str(entry.path)), durable=False)
    with entry.exclusive("build"):
        if versions := folder.versions():
            try:
                return _open(entry, folder, config)
            except StoreError:  # cut short by a power failure, say
                folder.delete([manifest_name(version) for version in versions])
        folder.delete(folder.own_files())
        Builder(folder, config, runner()).from_files(*data_files(found, config))
    entry.settle()
    return _open(entry, folder, config)


def store_of_loaded(loaded: Any, name: str, config: Config) -> Store:
    entry = CacheEntry(config.cache, uuid.uuid4().hex, name, single_use=True)
    folder = Folder(Place(str(entry.path)), durable=False)
    Builder(folder, config, LocalRunner(1)).from_loaded(loaded, name)
    entry.settle()
    return _open(entry, folder, config)


def _open(entry: CacheEntry, folder: Folder, config: Config) -> Store:
    store = Store.open(folder, config.cache, key=entry.path.name)
    _ = store.episodes
    return store
