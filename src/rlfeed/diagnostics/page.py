"""The HTML report: one page with no scripts and nothing to fetch."""

from __future__ import annotations

import base64
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import Any

import numpy as np

from rlfeed.batch import Array, flatten, label
from rlfeed.diagnostics import plots
from rlfeed.diagnostics.checks import check
from rlfeed.diagnostics.step_checks import draw_steps
from rlfeed.episodes import Episodes
from rlfeed.sampling.columns import Columns

_MOST_DIMENSIONS = 60
_MOST_ROWS = 200
_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8"><title>rlfeed report</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2530; background: #fff }
body { max-width: 1110px; margin: 1.5em auto; padding: 0 1em }
h1 { margin-bottom: 0 } h2 { border-bottom: 1px solid #d8dee5; margin-top: 1.3em } h3 { margin: 1em 0 .2em }
p, td, li, h3 { overflow-wrap: anywhere } .quiet { color: #5a6675; margin: .2em 0 }
img { max-width: 100%; vertical-align: top } table { border-collapse: collapse }
th, td { text-align: left; padding: .15em 1.4em .15em 0; font-variant-numeric: tabular-nums }
.finding { border-left: 4px solid #d9a02b; padding: .1em .8em; margin: .6em 0 } .error { border-color: #c0392b }
.finding p { margin: .1em 0 }
</style>
"""


def render(episodes: Episodes, summary: dict[str, Any]) -> str:
    return _HEAD + "\n".join(_sections(episodes, summary)) + "\n</html>\n"


def _sections(episodes: Episodes, summary: dict[str, Any]) -> Iterator[str]:
    endings = ", ".join(f"{count:,} {name}" for name, count in summary["endings"].items() if count)
    others = f" and {len(summary['sources']) - 1:,} more" if len(summary["sources"]) > 1 else ""
    yield _tag("h1", f"{len(episodes):,} episodes, {episodes.num_steps:,} steps")
    yield _tag("p", f"{endings}. From {summary['sources'][0]['file'].rpartition('/')[2]}{others}.", "quiet")
    yield _tag("h2", "Episodes")
    pictures = [_image(plots.histogram(episodes.view.lengths, "length"), "Histogram of lengths")]
    if summary["return"]:
        pictures.append(_image(plots.histogram(episodes.returns, "return"), "Histogram of returns"))
        pictures.append(_image(plots.in_order(episodes.returns), "Return in recording order"))
    yield "".join(pictures)
    yield _tag("h2", "Findings")
    findings = check(episodes).findings
    for finding in findings:
        details = "".join(_tag("p", text, "quiet") for text in (*finding.places[:1], finding.advice))
        title = f"<p>{_tag('b', finding.severity)} {escape(finding.message)}</p>"
        yield f'<div class="finding {finding.severity}">{title}{details}</div>'
    yield "" if findings else _tag("p", "None.")
    for policy in episodes.policies:
        suffix = f" of {policy}" if len(episodes.policies) > 1 else ""
        yield from _policy_sections(episodes.select(policy=policy), suffix)
    yield _tag("h2", "Columns")
    yield _table(("name", "dtype", "shape", "mean", "std", "min", "max"), summary["columns"])
    yield _tag("h2", "Shards")
    yield _table(("episodes", "steps", "bytes"), summary["shards"])
    yield _tag("h2", "Sources")
    yield _table(("file", "steps", "bytes"), summary["sources"])
    yield from (_tag("p", note, "quiet") for note in summary["notes"])


def _policy_sections(episodes: Episodes, suffix: str) -> Iterator[str]:
    yield _tag("h2", f"Observations and actions{suffix}")
    for key, values in draw_steps(Columns(episodes.view)).items():
        if key[0] not in ("obs", "actions") or values.dtype.kind not in "biuf" or not values.size:
            continue
        if _is_image(values):
            yield _tag("h3", f"{label(key)}: some frames")
            yield _image(
                plots.frames(values[np.linspace(0, len(values) - 1, min(6, len(values))).astype(int)]), "Frames"
            )
            continue
        shown = f", the first {_MOST_DIMENSIONS} dimensions" if values[0].size > _MOST_DIMENSIONS else ""
        yield _tag("h3", f"{label(key)}{shown}")
        yield _image(plots.dimensions(values.reshape(len(values), -1)[:, :_MOST_DIMENSIONS]), "A histogram a dimension")
    if np.isfinite(episodes.returns).any():
        chosen = [int(np.nanargmax(episodes.returns)), int(np.nanargmin(episodes.returns))]
        yield _tag("h2", f"Best and worst episodes{suffix}")
        named = (f"{episodes.view.origin(n)} (return {episodes.returns[n]:.6g})" for n in chosen)
        yield from (
            _tag("p", f"{title}: {text}", "quiet") for title, text in zip(("Best", "Worst"), named, strict=True)
        )
        yield _image(plots.episodes([_panels(episodes[position]) for position in chosen]), "Best and worst episodes")


def _panels(episode: dict[str, Any]) -> dict[str, Array]:
    panels = {}
    for name in ("rewards", "obs", "actions"):
        leaves = [v for v in flatten(episode[name]).values() if v.dtype.kind in "biuf" and not _is_image(v)]
        if leaves:
            panels[name] = np.column_stack([leaf.reshape(len(leaf), -1)[:, :8] for leaf in leaves]).astype(float)
    return panels


def _is_image(values: Array) -> bool:
    return bool(values.dtype == np.uint8 and values.ndim in (3, 4) and sorted(values.shape[1:])[-2] >= 8)


def _tag(name: str, text: str, style: str = "") -> str:
    return f'<{name} class="{style}">{escape(text)}</{name}>'


def _image(png: bytes, description: str) -> str:
    width = int.from_bytes(png[16:20]) * 2 // 3
    return f'<img alt="{description}" width="{width}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'


def _table(names: Sequence[str], rows: Sequence[dict[str, Any]]) -> str:
    def line(tag: str, cells: Iterable[Any]) -> str:
        texts = (f"{c:.4g}" if isinstance(c, float) else f"{c:,}" if isinstance(c, int) else str(c) for c in cells)
        return f"<tr>{''.join(_tag(tag, text) for text in texts)}</tr>"

    body = "".join(line("td", (row.get(name, "") for name in names)) for row in rows[:_MOST_ROWS])
    more = _tag("p", f"And {len(rows) - _MOST_ROWS:,} more.", "quiet") if len(rows) > _MOST_ROWS else ""
    return f"<table>{line('th', names)}{body}</table>{more}"
