"""Plain output that fits 80 columns. Text from data is never read as markup or as terminal codes."""

from __future__ import annotations

import json
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
LISTED = 10


def say(text: str = "", indent: str = "") -> None:
    """Wraps at spaces only, so that a path can be copied."""
    width = min(shutil.get_terminal_size().columns, 100)
    print(
        textwrap.fill(
            _safe(text),
            width,
            initial_indent=indent,
            subsequent_indent=indent,
            break_long_words=False,
            break_on_hyphens=False,
        )
    )


def complain(text: str) -> None:
    print(_safe(text), file=sys.stderr, flush=True)


def show_json(value: Any, one_line: bool = False) -> None:
    print(json.dumps(value, indent=None if one_line else 2, allow_nan=False), flush=True)


def show_table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Numbers go right. Text that doesn't fit is folded."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    rows, table = list(rows), Table(box=None, pad_edge=False)
    for place, heading in enumerate(headings):
        is_number = any(isinstance(row[place], int | float) for row in rows)
        table.add_column(
            Text(_safe(heading)), justify="right" if is_number else "left", no_wrap=is_number, overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(_safe(cell(value))) for value in row))
    Console(highlight=False).print(table)


def show_some(title: str, lines: Sequence[str]) -> None:
    if lines:
        print()
        say(title)
        for line in lines[:LISTED]:
            say(line, "  ")
    if len(lines) > LISTED:
        say(f"and {len(lines) - LISTED:,} more (--json lists all)", "  ")


def show_leftovers(skipped: Sequence[dict[str, Any]], notes: Sequence[str]) -> None:
    show_some(
        f"Skipped {counted(len(skipped), 'record')}:",
        [f"{s['file']}, record {s['record']}: {s['cause']}" for s in skipped],
    )
    show_some("Notes:", notes)


def show_shards(shards: Sequence[dict[str, int]]) -> None:
    show_table(
        ("shard", "episodes", "steps", "bytes"),
        ((n, s["episodes"], s["steps"], s["bytes"]) for n, s in enumerate(shards)),
    )


def cell(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(cell, value))}]"
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size(count: int) -> str:
    from rich.filesize import decimal

    return decimal(count)


@contextmanager
def progress_bar() -> Iterator[Any]:
    """Gives the function to report progress to. It draws on a terminal only, with no thread, since ingest forks."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    columns = (
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.DownloadColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(
        "Reading", *columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total, refresh=True)


def _safe(text: str) -> str:
    return _CONTROLS.sub(lambda match: repr(match[0])[1:-1], text)
