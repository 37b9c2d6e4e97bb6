"""Commands that look at data or at the pipeline: inspect, check and profile."""

from __future__ import annotations

import re
from dataclasses import asdict
from typing import Annotated, Any

import typer

import rlfeed
from rlfeed.cli.options import AsJson, Sources, with_settings
from rlfeed.cli.printing import (
    cell,
    counted,
    say,
    show_json,
    show_leftovers,
    show_shards,
    show_some,
    show_table,
    size,
)
from rlfeed.errors import ConfigError
from rlfeed.profiles import Stage

_BAR_WIDTH = 36
_SHOWN_STEPS = 4


@with_settings()
def inspect(
    sources: Sources,
    settings: dict[str, Any],
    episode: Annotated[int | None, typer.Option(help="Show this episode, and where it came from.")] = None,
    html: Annotated[str | None, typer.Option(help="Also write a page with plots and findings.", metavar="FILE")] = None,
    as_json: AsJson = False,
) -> None:
    """Show what the data holds."""
    summary = rlfeed.inspect(sources, episode, html, **settings)
    if as_json:
        return show_json(summary)
    (_show_overview if episode is None else _show_episode)(summary)
    if html:
        print()
        say(f"Wrote {html}.")


def _show_overview(summary: dict[str, Any]) -> None:
    endings = ", ".join(f"{count:,} {name}" for name, count in summary["endings"].items() if count)
    say(f"{counted(summary['episodes'], 'episode')} ({endings})")
    say(f"{counted(summary['steps'], 'step')}, {size(summary['bytes'])}")
    for name in ("return", "length"):
        if summary[name]:
            _show_histogram(name, summary[name])
    policies = list(dict.fromkeys(row["policy"] for row in summary["columns"]))
    for policy in policies:
        print()
        figures = ("mean", "std", "min", "max")
        rows = (row for row in summary["columns"] if row["policy"] == policy)
        show_table(
            ("column" if len(policies) == 1 else f"column of {policy}", "type", *figures),
            ((row["name"], f"{row['dtype']}{row['shape'] or ''}", *map(row.get, figures)) for row in rows),
        )
    if len(summary["shards"]) > 1:
        print()
        show_shards(summary["shards"])
    sources = [f"{s['file']} ({counted(s['steps'], 'step')}{', removed' * s['removed']})" for s in summary["sources"]]
    show_some(f"From {counted(len(sources), 'source')}:", sources)
    show_leftovers(summary["skipped"], summary["notes"])


def _show_histogram(name: str, spread: dict[str, Any]) -> None:
    print()
    say(f"{name}: " + ", ".join(f"{figure} {cell(spread[figure])}" for figure in ("mean", "min", "median", "max")))
    for edge, count in zip(spread["edges"], spread["counts"], strict=False) if len(spread["counts"]) > 1 else ():
        bar = "#" * -(-_BAR_WIDTH * count // max(spread["counts"]))
        print(f"  from {cell(edge):>10} {count:>10,} {bar}".rstrip())


def _show_episode(episode: dict[str, Any]) -> None:
    total = "" if episode["return"] is None else f", return {cell(episode['return'])}"
    say(f"Episode {episode['eps_id']}: {counted(episode['length'], 'step')}{total}, {episode['ending']}")
    for name in ("source_id", "agent", "starts_at", "ends_at"):
        if episode.get(name) is not None:
            say(f"{name.replace('_', ' ')}: {episode[name]}")
    columns, length = episode["columns"], episode["length"]
    names = [name for name in columns if name.partition("/")[0] in ("obs", "actions", "rewards")][:4]
    steps = [t for t in range(length) if t < _SHOWN_STEPS or t >= length - _SHOWN_STEPS]
    print()
    show_table(("t", *names), ((t, *(_step_value(columns[name], t) for name in names)) for t in steps))
    print()
    say("--json gives every step and column.")


def _step_value(column: Any, t: int) -> Any:
    if isinstance(column, str):
        return column
    text = cell(column[t])
    return column[t] if len(text) <= 90 else text[:86] + " ..."


@with_settings()
def check(
    sources: Sources,
    settings: dict[str, Any],
    action_bounds: Annotated[
        str | None, typer.Option(help="Such as -2:2, or -1,0:1,5 with one a dimension.", metavar="LOW:HIGH")
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    as_json: AsJson = False,
) -> None:
    """Find defects in the data. Exits with 1 on errors."""
    report = rlfeed.check(sources, _bounds(action_bounds) if action_bounds else None, **settings)
    if as_json:
        show_json(report.to_dict())
    else:
        for finding in report.findings:
            say(f"{finding.severity.upper()} {finding.kind}")
            for line in (finding.message, *(f"at {place}" for place in finding.places), finding.advice):
                say(line, "  ")
            print()
        say(f"{counted(len(report.errors), 'error')}, {counted(len(report.findings) - len(report.errors), 'warning')}.")
    raise typer.Exit(bool(report.findings if strict else report.errors))


def _bounds(text: str) -> tuple[Any, Any]:
    try:
        low, high = ([float(number) for number in side.split(",")] for side in text.split(":"))
    except ValueError:
        raise ConfigError(f"--action-bounds must look like -2:2 or -1,0:1,5, not {text!r}.") from None
    return (low, high) if len(low) > 1 or len(high) > 1 else (low[0], high[0])


@with_settings()
def profile(
    settings: dict[str, Any],
    sources: Annotated[list[str] | None, typer.Argument(help="A source or a store to run the pipeline on.")] = None,
    batch_size: Annotated[int, typer.Option(help="Samples a batch.")] = 256,
    step_ms: Annotated[float, typer.Option(min=0, help="Milliseconds that the stand-in trainer takes a batch.")] = 5.0,
    seconds: Annotated[float, typer.Option(help="How long to feed it.")] = 2.0,
    out: Annotated[str | None, typer.Option(help="Write the store here, to time that disk.", metavar="DIR")] = None,
    save: Annotated[str | None, typer.Option(help="Save the profile.", metavar="FILE")] = None,
    saved: Annotated[str | None, typer.Option("--load", help="Query a saved profile instead.", metavar="FILE")] = None,
    where: Annotated[list[str] | None, typer.Option(help="Such as kind=fetch,decode or id!=0 or kind~ec.")] = None,
    sort: Annotated[str, typer.Option(help="id, kind, workers, seconds, items, bytes or usage.")] = "id",
    descending: Annotated[bool, typer.Option("--descending", help="Largest first.")] = False,
    stage: Annotated[int | None, typer.Option(help="Show this stage, with its parent.")] = None,
    samples: Annotated[bool, typer.Option("--samples", help="With --json: include the queues' samples.")] = False,
    high: Annotated[float, typer.Option(help="A queue is full from this usage on.")] = 0.8,
    low: Annotated[float, typer.Option(help="A queue is empty below this usage.")] = 0.2,
    as_json: AsJson = False,
) -> None:
    """Find out whether a trainer would wait for data, and why."""
    if bool(sources) == bool(saved):
        raise ConfigError("Give either a source, or a saved profile with --load.")
    if saved:
        result = rlfeed.Profile.load(saved)
    else:
        result = rlfeed.profile(sources, batch_size, step_seconds=step_ms / 1000, seconds=seconds, out=out, **settings)
    if save:
        result.save(save)
    filters = _filters(where or [])
    if stage is not None:
        filters = {"id": {"in": [found.id for found in result.lookup(stage)[:2] if isinstance(found, Stage)]}}
    stages = result.query(filters, sort, descending, samples)
    if as_json:
        chosen = {"verdict": result.verdict(high, low), "bottlenecks": [s.id for s in result.bottlenecks(high, low)]}
        return show_json(result.to_dict(False) | chosen | {"stages": list(map(asdict, stages))})
    say(result.verdict(high, low))
    print()
    is_tree = not filters and sort == "id"
    show_table(
        ("id", "stage", "feeds", "workers", "seconds", "items", "bytes", "output queue"),
        (
            (
                s.id,
                " " * _depth(result, s) * is_tree + s.kind,
                s.parent,
                s.workers,
                s.seconds,
                s.items,
                size(s.bytes) if s.bytes else "",
                _queue(s),
            )
            for s in (reversed(stages) if is_tree and not descending else stages)
        ),
    )


def _depth(result: rlfeed.Profile, stage: Stage) -> int:
    return 0 if stage.parent is None else 1 + _depth(result, result.stage(stage.parent))


def _queue(stage: Stage) -> str:
    return f"{stage.queue.usage:.0%} of {stage.queue.capacity}" if stage.queue else ""


def _filters(conditions: list[str]) -> dict[str, dict[str, Any]]:
    filters: dict[str, dict[str, Any]] = {}
    for condition in conditions:
        if not (match := re.fullmatch(r"(\w+)(=|!=|~)(.+)", condition)):
            raise ConfigError(f"--where must look like kind=fetch,decode or id!=0 or kind~ec, not {condition!r}.")
        values = [int(value) if value.isdigit() else value for value in match[3].split(",")]
        test = {"=": "in", "!=": "not_in", "~": "contains"}[match[2]]
        filters.setdefault(match[1], {})[test] = match[3] if test == "contains" else values
    return filters
