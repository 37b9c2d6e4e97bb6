"""The report's pictures, as PNG bytes. No name from the data is drawn: the page says those, as text."""

from __future__ import annotations

import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlfeed.batch import Array
from rlfeed.errors import require

_BLUE, _ORANGE = "#2a6fb0", "#d9772b"
_MOST_POINTS = 4000


def histogram(values: Array, label: str) -> bytes:
    figure, (axes,) = _figure(1, 1, 3.6, 2.4)
    _bars(axes, values, 30)
    axes.set(xlabel=label, ylabel="episodes")
    return _png(figure)


def in_order(returns: Array) -> bytes:
    figure, (axes,) = _figure(1, 1, 3.6, 2.4)
    shown = _thinned(len(returns))
    axes.plot(shown, returns[shown], ".", color=_BLUE, markersize=4 if len(shown) < 300 else 1.5)
    axes.set(xlabel="episode, in recording order", ylabel="return")
    return _png(figure)


def dimensions(values: Array) -> bytes:
    """A histogram for each column of [steps, width]."""
    across = min(6, values.shape[1])
    figure, grid = _figure(math.ceil(values.shape[1] / across), across, 1.8, 1.3)
    for dimension, axes in enumerate(grid):
        if dimension >= values.shape[1]:
            axes.set_axis_off()
            continue
        _bars(axes, values[:, dimension], 25)
        axes.set_title(f"[{dimension}]", fontsize=8)
        axes.set_yticks([])
        axes.locator_params(axis="x", nbins=3)
    return _png(figure)


def episodes(best_and_worst: Sequence[dict[str, Array]]) -> bytes:
    """Each episode gives [steps, width] under the names of its panels."""
    names = list(best_and_worst[0])
    figure, grid = _figure(2, len(names), 3.6, 1.8)
    for row, (title, colour, episode) in enumerate(
        zip(("best", "worst"), (_BLUE, _ORANGE), best_and_worst, strict=True)
    ):
        for axes, name in zip(grid[row * len(names) :], names, strict=False):
            shown = _thinned(len(episode[name]))
            axes.plot(
                shown, episode[name][shown, :8], linewidth=1, color=colour if episode[name].shape[1] == 1 else None
            )
            axes.set_title(f"{title}: {name}", fontsize=9)
    return _png(figure)


def frames(images: Array) -> bytes:
    figure, grid = _figure(1, len(images), 1.8, 1.8)
    for axes, image in zip(grid, images, strict=True):
        image = np.moveaxis(image, 0, -1) if image.ndim == 3 and image.shape[0] < image.shape[2] else image
        axes.imshow(image if image.ndim == 2 or image.shape[2] == 3 else image[..., 0], cmap="gray", vmin=0, vmax=255)
        axes.set_axis_off()
    return _png(figure)


def _bars(axes: Any, values: Array, bins: int) -> None:
    values = values[np.isfinite(values)].astype(float)
    low, high = (values.min(), values.max()) if len(values) else (0, 0)
    margin = 0 if high - low > 1e-9 * abs(high) else max(0.5, abs(high) * 0.01)
    counts, edges = np.histogram(values, bins, (low - margin, high + margin))
    axes.stairs(counts, edges, fill=True, color=_BLUE)


def _thinned(count: int) -> Array:
    return np.arange(0, count, math.ceil(count / _MOST_POINTS))


def _figure(rows: int, across: int, width: float, height: float) -> tuple[Any, Any]:
    figure = require("matplotlib.figure", "plot").Figure((width * across, height * rows), layout="tight")
    grid = figure.subplots(rows, across, squeeze=False).ravel()
    for axes in grid:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=8)
    return figure, grid


def _png(figure: Any) -> bytes:
    stream = io.BytesIO()
    figure.savefig(stream, format="png", dpi=150, metadata={"Software": None})
    return stream.getvalue()
