"""A config -> a view of a store, built first if need be."""

from __future__ import annotations

from typing import Any

from rlfeed.cluster.connection import choose_runner, is_dataset
from rlfeed.config import Config
from rlfeed.errors import ConfigError
from rlfeed.formats.loaders import find_loader
from rlfeed.ingest.cached import store_of_files, store_of_loaded
from rlfeed.ingest.survey import survey
from rlfeed.store.folder import Folder
from rlfeed.store.store import Store
from rlfeed.store.view import View


def open_view(config: Config) -> View:
    if config.loader_fn is not None:
        return view_of_loaded(find_loader(config)(), config)
    found = survey(config)
    if found.store is None:
        return View.whole(store_of_files(found, config, lambda: choose_runner(config)))
    store = Store.open(Folder(found.store), config.cache, found.version)
    # RLlib's configs always name a format, so that may stay. Other settings would silently do nothing.
    settings = {key: value for key, value in config.recipe.items() if key not in ("format", "policy", "on_error")}
    if ignored := [key for key, value in settings.items() if (store.manifest.recipe or {}).get(key) != value]:
        raise ConfigError(f"{store.name} is a store, which is decoded already, so `{ignored[0]}` can't apply to it.")
    view = View.whole(store)
    return view.of_policy(config.policy) if config.policy else view


def view_of_loaded(loaded: Any, config: Config) -> View:
    return View.whole(store_of_loaded(as_tables(loaded), loader_name(config), config))


def as_tables(loaded: Any) -> Any:
    if not is_dataset(loaded):
        return loaded
    from rlfeed.cluster.datasets import tables

    return tables(loaded)


def loader_name(config: Config) -> str:
    loader = config.loader_fn
    return f"loader {loader if isinstance(loader, str) else getattr(loader, '__name__', type(loader).__name__)}"
