"""Commands that write or keep data: shard, export, verify, gc and cache."""

from __future__ import annotations

import signal
import threading
from dataclasses import asdict
from datetime import datetime
from typing import Annotated, Any

import typer

import rlfeed
from rlfeed.cli.options import AsJson, Sources, duration, with_settings
from rlfeed.cli.printing import (
    complain,
    counted,
    progress_bar,
    say,
    show_json,
    show_leftovers,
    show_shards,
    show_some,
    show_table,
    size,
)

StorePath = Annotated[str, typer.Argument(help="A store's folder, or one of its manifests.")]
CacheDir = Annotated[str | None, typer.Option(help="Where the cache is.", metavar="DIR")]
cache = typer.Typer(no_args_is_help=True, help="List or shrink the cache.", rich_markup_mode=None)


@with_settings()
def shard(
    sources: Sources,
    out: Annotated[str, typer.Option(help="The store's folder or URL.", metavar="DIR")],
    settings: dict[str, Any],
    shards: Annotated[int | None, typer.Option(help="Line the store's files up with this many shards.")] = None,
    compress: Annotated[bool | None, typer.Option(help="Compress new segments with zstd.")] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep running, and commit files as they arrive.")] = False,
    interval: Annotated[str, typer.Option(help="With --watch: how often to look.")] = "5s",
    settle: Annotated[str, typer.Option(help="With --watch: how long a file must stay unchanged.")] = "10s",
    ray_address: Annotated[str | None, typer.Option(help="Run the ingest on this Ray cluster.")] = None,
    as_json: AsJson = False,
) -> None:
    """Read data into a store, or add what is new to one."""
    if ray_address:
        from rlfeed.cluster.connection import connect

        connect(ray_address)
    if watch:
        stop = threading.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: stop.set())
        timing: dict[str, Any] = {"interval": duration(interval), "settle": duration(settle)}
        for event in rlfeed.watch(sources, out, shards, compress=compress, stop=stop, **timing, **settings):
            _log(event, as_json)
        return
    with progress_bar() as progress:
        summary = rlfeed.shard(sources, out, shards, compress=compress, progress=progress, **settings)
    if as_json:
        return show_json(asdict(summary))
    say(f"{summary.store}: {_in_a_line(summary)}")
    print()
    show_shards(summary.shards)
    removed = summary.removed_files
    show_some(f"Kept the episodes of {counted(len(removed), 'source file')} since removed:", removed)
    show_leftovers(summary.skipped, summary.notes)


def _in_a_line(summary: Any) -> str:
    totals = f"{counted(summary.episodes, 'episode')}, {counted(summary.steps, 'step')}, {size(summary.bytes)}"
    if not summary.committed:
        return f"version {summary.version} is up to date, with {totals}."
    read = (
        f"Read {summary.new_files:,} new and {summary.changed_files:,} changed files"
        if summary.new_files + summary.changed_files
        else "Written"
    )
    return f"version {summary.version} has {totals}. {read} in {summary.seconds:.1f} s."


def _log(event: Any, as_json: bool) -> None:
    now = datetime.now().astimezone().isoformat(timespec="seconds")
    if isinstance(event, Exception) and as_json:
        show_json({"time": now, "event": "error", "file": getattr(event, "file", None), "error": str(event)}, True)
    elif isinstance(event, Exception):
        complain(f"{now} error: {event}")
    elif as_json:
        lengths = {name: len(getattr(event, name)) for name in ("removed_files", "skipped")}
        show_json({"time": now, "event": "commit"} | asdict(event) | lengths, True)
    else:
        skipped = f" {counted(len(event.skipped), 'record')} skipped in all." if event.skipped else ""
        print(f"{now} {_in_a_line(event)}{skipped}", flush=True)


@with_settings()
def export(
    sources: Sources,
    to: Annotated[str, typer.Option(help="The format to write.", metavar="parquet|json|minari|d4rl")],
    out: Annotated[str, typer.Option(help="A new file, folder or URL.", metavar="PATH")],
    settings: dict[str, Any],
    allow_loss: Annotated[bool, typer.Option("--allow-loss", help="Go on without what the format can't hold.")] = False,
    as_json: AsJson = False,
) -> None:
    """Write data in another tool's format."""
    episodes = rlfeed.load(sources, **settings)
    losses = episodes.export(out, to, allow_loss=allow_loss, storage_options=settings.get("storage_options"))
    if as_json:
        return show_json({"episodes": len(episodes), "steps": episodes.num_steps, "losses": losses})
    say(f"Exported {counted(len(episodes), 'episode')} as {to}.")
    show_some("Not held:", losses)


@with_settings(reading=False)
def verify(store: StorePath, settings: dict[str, Any], as_json: AsJson = False) -> None:
    """Check every file of a store against its hash."""
    problems = rlfeed.verify(store, **settings)
    if as_json:
        show_json({"ok": not problems, "damaged": [{"file": error.file, "cause": error.cause} for error in problems]})
    else:
        for line in [
            *map(str, problems),
            f"{counted(len(problems), 'file')} damaged." if problems else "Every file is whole.",
        ]:
            say(line)
    raise typer.Exit(bool(problems))


@with_settings(reading=False)
def gc(
    store: StorePath,
    settings: dict[str, Any],
    keep: Annotated[str, typer.Option(help="Keep versions that were superseded less long ago.")] = "7d",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be removed.")] = False,
    as_json: AsJson = False,
) -> None:
    """Remove a store's abandoned files and old versions."""
    done = rlfeed.gc(store, duration(keep), dry_run, **settings)
    if as_json:
        return show_json(asdict(done))
    verb = "Would remove" if dry_run else "Removed"
    say(f"{verb} {counted(len(done.versions), 'version')} and {counted(len(done.files), 'file')}.")
    if done.writers:
        say("A writer is running, so files that no version names yet were left alone.")


@cache.command("list")
def list_cache(cache_dir: CacheDir = None, as_json: AsJson = False) -> None:
    """Show the cache's entries, least recently used first."""
    from rlfeed.config import cache_folder
    from rlfeed.store.cache import items, size_limit

    folder = cache_folder(cache_dir)
    found = items(folder)
    total = sum(item.bytes for item in found)
    if as_json:
        return show_json(
            {"folder": str(folder), "bytes": total, "limit": size_limit(), "entries": list(map(asdict, found))}
        )
    say(f"{folder}: {size(total)} of at most {size(size_limit())}.")
    used = ("in use" if item.in_use else f"{datetime.fromtimestamp(item.last_used):%Y-%m-%d}" for item in found)
    if found:
        show_table(
            ("what", "bytes", "last used"),
            ((item.label, item.bytes, when) for item, when in zip(found, used, strict=True)),
        )


@cache.command("prune")
def prune_cache(
    keep: Annotated[str, typer.Option(help="The size to shrink it to, such as 10GB.")] = "0",
    cache_dir: CacheDir = None,
    as_json: AsJson = False,
) -> None:
    """Remove entries that no process is using."""
    from rlfeed.config import cache_folder
    from rlfeed.store.cache import parse_size, prune

    removed = prune(cache_folder(cache_dir), parse_size(keep))
    if as_json:
        return show_json({"removed": list(map(asdict, removed))})
    say(f"Removed {len(removed):,} of the entries, and freed {size(sum(item.bytes for item in removed))}.")
