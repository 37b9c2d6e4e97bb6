"""The flags that set config keys, shared by every command that takes a source."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from typing import Annotated, Any

import typer

from rlfeed.errors import ConfigError

Sources = Annotated[
    list[str], typer.Argument(help="Files, folders, globs, archives, URLs, a store, or one YAML config.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def _flag(kind: Any, name: str, help: str, metavar: str | None = None) -> Any:
    return Annotated[kind | None, typer.Option(name, help=help, metavar=metavar)]


_STORAGE = {
    "storage_options": _flag(list[str], "--storage-option", "Passed to fsspec, such as anon=true.", "KEY=VALUE"),
    "cache_dir": _flag(str, "--cache-dir", "Where the cache is.", "DIR"),
    "version": _flag(int, "--version", "Which version of a store to open."),
}
_READING = {
    "format": _flag(str, "--format", "The files' format, if their names don't tell."),
    "columns": _flag(list[str], "--column", "A role's source column, such as obs='state_*' or obs=x,y.", "ROLE=COLUMN"),
    "episode_end": _flag(str, "--episode-end", "The one column that ends episodes.", "COLUMN"),
    "id_scope": _flag(str, "--id-scope", "Where episode ids are unique.", "file|all"),
    "record_is": _flag(str, "--record-is", "What one row or line holds.", "step|episode"),
    "policy": _flag(str, "--policy", "One policy of a multi-agent recording."),
    "dtypes": _flag(list[str], "--dtype", "A cast, such as obs=float32.", "COLUMN=TYPE"),
    "exclude": _flag(list[str], "--exclude", "A column not to read.", "COLUMN"),
    "csv_options": _flag(list[str], "--csv-option", "Such as delimiter=';'.", "KEY=VALUE"),
    "on_error": _flag(str, "--on-error", "What to do with a bad record.", "raise|skip"),
    "limits": _flag(list[str], "--limit", "Such as line_bytes=2000000000.", "KEY=VALUE"),
    "base_dir": _flag(str, "--base-dir", "Where else to look for a relative path.", "DIR"),
    "parallelism": _flag(int, "--parallelism", "How many read tasks run at once."),
    "num_cpus_per_read_task": _flag(float, "--num-cpus-per-read-task", "CPUs that a task reserves on Ray."),
}


def with_settings(reading: bool = True) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Replaces a command's `settings` parameter by flags, whose values it then gets as keywords for `load`."""
    flags = (_READING if reading else {}) | _STORAGE

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            given = {name: value for name in flags if (value := arguments.pop(name)) is not None and value != []}
            command(settings={name: _setting(name, value) for name, value in given.items()}, **arguments)

        own = [p for p in inspect.signature(command, eval_str=True).parameters.values() if p.name != "settings"]
        added = [
            inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=a) for n, a in flags.items()
        ]
        wrapper.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *added)}
        return wrapper

    return decorate


def duration(text: str) -> float:
    """Seconds, from text such as 90, 30m or 7d."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([smhdw]?)", text.strip())
    if match is None:
        raise ConfigError(f"{text!r} is not a duration. Write it like 90s, 30m, 12h or 7d.")
    return float(match[1]) * _SECONDS[match[2]]


def _setting(name: str, value: Any) -> Any:
    if not isinstance(value, list) or name == "exclude":
        return value
    if not all("=" in pair for pair in value):
        raise ConfigError(f"Each value for `{name}` must look like KEY=VALUE.")
    pairs = dict(pair.split("=", 1) for pair in value)
    if name == "columns":
        return {role: text.split(",") if "," in text else text or None for role, text in pairs.items()}
    words = {"true": True, "false": False, "\\t": "\t"}
    return {key: words.get(text.lower(), text) for key, text in pairs.items()}
