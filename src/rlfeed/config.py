"""The one validated config behind `load`, `input_config`, config files and the CLI."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import platformdirs
import pydantic
import yaml

from rlfeed.errors import ConfigError, MissingPathError, suggestion

ROLES = ("obs", "actions", "rewards", "new_obs", "terminateds", "truncateds", "eps_id", "t", "agent")
CONFIG_SUFFIXES = (".yaml", ".yml")
_DECODING_KEYS = {
    "format", "columns", "id_scope", "record_is", "dtypes", "exclude", "episode_end", "policy", "csv_options",
    "on_error",
}  # fmt: skip


class _Model(pydantic.BaseModel):
    # Inputs stay out of pydantic's messages, since storage_options holds credentials.
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        for key in given:
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}. {suggestion(str(key), cls.model_fields)}")
        return {key: value for key, value in given.items() if value is not None}


class Limits(_Model):
    """Sizes past which input is refused."""

    line_bytes: pydantic.PositiveInt = 2**30
    array_bytes: pydantic.PositiveInt = 2**31
    unpack_ratio: pydantic.PositiveInt = 250

    def unpacked_bytes(self, packed: int) -> int:
        """The most that an archive or a compressed stream of this size may hold."""
        return max(self.array_bytes, self.unpack_ratio * packed)


class CsvOptions(_Model):
    delimiter: str | None = pydantic.Field(default=None, min_length=1, max_length=1)
    quote: str | None = pydantic.Field(default=None, min_length=1, max_length=1)
    decimal: Literal[".", ","] | None = None
    encoding: str = "utf-8"
    skip_rows: pydantic.NonNegativeInt | None = None
    multiline: bool = False


class Config(_Model):
    """Where the data is and how to read it. docs/config.md explains each key."""

    paths: tuple[str, ...] = ()
    format: str | None = None
    loader_fn: Callable[[], Any] | str | None = None
    columns: dict[str, str | tuple[str, ...] | None] = {}
    episode_end: str | None = None
    id_scope: Literal["file", "all"] | None = None
    record_is: Literal["step", "episode"] | None = None
    policy: str | None = None
    dtypes: dict[str, str] = {}
    exclude: tuple[str, ...] = ()
    csv_options: CsvOptions = CsvOptions()
    base_dir: str | None = None
    parallelism: pydantic.PositiveInt | None = None
    num_cpus_per_read_task: pydantic.NonNegativeFloat = 0.5
    storage_options: dict[str, Any] = pydantic.Field(default={}, repr=False)
    cache_dir: str | None = None
    on_error: Literal["raise", "skip"] = "raise"
    limits: Limits = Limits()
    version: pydantic.PositiveInt | None = None
    _folder: str | None = pydantic.PrivateAttr(default=None)

    @pydantic.field_validator("paths", "exclude", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        values = value if isinstance(value, list | tuple) else [value]
        return [cls._as_text(item) for item in values]

    @pydantic.field_validator("base_dir", "cache_dir", mode="before")
    @classmethod
    def _as_text(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @pydantic.field_validator("parallelism", mode="before")
    @classmethod
    def _rays_automatic(cls, value: Any) -> Any:
        return None if value == -1 else value

    @pydantic.field_validator("columns")
    @classmethod
    def _known_roles(cls, columns: dict[str, Any]) -> dict[str, Any]:
        for role in columns:
            if role not in ROLES:
                raise ValueError(f"unknown role {role!r}. {suggestion(role, ROLES)}")
        return columns

    @pydantic.field_validator("dtypes", mode="before")
    @classmethod
    def _dtype_names(cls, dtypes: Any) -> Any:
        if not isinstance(dtypes, Mapping):
            return dtypes
        try:
            return {name: np.dtype(dtype).name for name, dtype in dtypes.items()}
        except TypeError as error:
            raise ValueError(str(error)) from None

    @pydantic.model_validator(mode="after")
    def _one_source(self) -> Config:
        if self.loader_fn is not None and (self.paths or self.format):
            raise ValueError("give either `loader_fn`, or `paths` and `format`, not both")
        if self.loader_fn is None and not self.paths:
            raise ValueError("give `paths` or a `loader_fn`")
        if "" in self.paths:
            raise ValueError("`paths` holds an empty path")
        return self

    @property
    def folder(self) -> str:
        """Where relative paths start: the config file's folder, or else the working folder."""
        return self._folder or os.getcwd()

    @property
    def search_folders(self) -> list[str]:
        base = self.base_dir or os.environ.get("RLFEED_BASE_DIR")
        # Ray Tune moves each trial into a folder of its own, and notes where the run was started.
        folders = [self.folder, os.environ.get("TUNE_ORIG_WORKING_DIR"), base]
        return [folder if "://" in folder else self._absolute(folder) for folder in folders if folder]

    @property
    def cache(self) -> Path:
        return cache_folder(self.cache_dir and self._absolute(self.cache_dir))

    @property
    def recipe(self) -> dict[str, Any]:
        """The settings that decide which episodes come out of given files."""
        return self.model_dump(mode="json", include=_DECODING_KEYS, exclude_defaults=True)

    def anchored(self) -> Config:
        """A copy whose relative paths mean the same in a process with another working folder."""
        copy = self.model_copy(update={"base_dir": self.base_dir or os.environ.get("RLFEED_BASE_DIR")})
        copy._folder = self.folder
        return copy

    def _absolute(self, path: str) -> str:
        return os.path.join(self.folder, os.path.expanduser(path))


def cache_folder(chosen: str | os.PathLike[str] | None = None) -> Path:
    folder = chosen or os.environ.get("RLFEED_CACHE_DIR") or platformdirs.user_cache_dir("rlfeed")
    return Path(folder).expanduser().absolute()


def make_config(source: Any = None, **overrides: Any) -> Config:
    """The config for anything that `load` takes. Keywords win over the source's own settings."""
    if isinstance(source, list | tuple) and len(source) == 1:
        source = source[0]
    folder = None
    if isinstance(source, Config):
        settings, folder = dict(source), source._folder
    elif _names_config_file(source):
        path = Path(source).expanduser().absolute()
        settings, folder = _unwrap(_read_yaml(path)), str(path.parent)
    elif isinstance(source, Mapping) or hasattr(source, "input_config"):
        settings = _unwrap(source)
    elif callable(source):
        settings = {"loader_fn": source}
    elif isinstance(source, list | tuple) and any(map(_names_config_file, source)):
        raise ConfigError("A config file must be the only source. List the other paths in it.")
    else:
        settings = {"paths": source}
    for key, value in overrides.items():
        if isinstance(value, Mapping) and isinstance(settings.get(key), Mapping | _Model):
            settings[key] = {**dict(settings[key]), **value}
        elif value is not None:
            settings[key] = value
    try:
        config = Config.model_validate(settings)
    except pydantic.ValidationError as error:
        origin = f"{source}: " if _names_config_file(source) else ""
        raise ConfigError(f"{origin}bad config: {describe(error)}") from None
    config._folder = folder
    return config


def describe(error: pydantic.ValidationError) -> str:
    problems = []
    for problem in error.errors()[:3]:
        where = ".".join(map(str, problem["loc"][:2]))
        message = problem["msg"].removeprefix("Value error, ")
        problems.append(f"{where}: {message}" if where else message)
    return "; ".join(problems)


def _names_config_file(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and os.fspath(source).lower().endswith(CONFIG_SUFFIXES)


def _unwrap(config: Any) -> dict[str, Any]:
    """The settings inside RLlib's `input` and `input_config` wrapper, if there is one."""
    if not isinstance(config, Mapping):
        config = {"input": config.input_, "input_config": config.input_config}
    if not {"input", "input_", "input_config"} & config.keys():
        return dict(config)
    kind = config.get("input", config.get("input_", "dataset"))
    if kind != "dataset":
        raise ConfigError(f"`input` must be 'dataset', not {kind!r}. Put paths in `input_config`.")
    if stray := sorted(config.keys() & Config.model_fields.keys()):
        raise ConfigError(f"{', '.join(stray)} must stand inside `input_config`, not beside it.")
    settings = config.get("input_config") or {}
    if not isinstance(settings, Mapping):
        raise ConfigError("`input_config` must map keys such as `paths` to values.")
    return dict(settings)


class _UniqueKeyLoader(yaml.SafeLoader):
    """PyYAML lets the last of two equal keys win, which would silently drop a `paths`."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [key.value for key, _ in node.value]
        for position, (key, _) in enumerate(node.value):
            if key.value in names[:position]:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is set twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def _read_yaml(path: Path) -> Mapping[str, Any]:
    try:
        with path.open("rb") as stream:
            settings = _UniqueKeyLoader(stream).get_single_data()
    except FileNotFoundError:
        raise MissingPathError(f"The config file {path} does not exist.") from None
    except (yaml.YAMLError, OSError, RecursionError, ValueError) as error:
        # A secret that starts with * or ! is taken for an alias or a tag.
        cause = re.sub(r"(alias|anchor|tag|handle) ['\"].*", r"\1. Put the value in quotes.", str(error))
        raise ConfigError(f"{path} can't be read as YAML: {cause}") from None
    if not isinstance(settings, Mapping):
        raise ConfigError(f"{path} must map keys such as `paths` to values.")
    return settings
