"""Clocks, and rows of the results table."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import rlfeed

RECORDED = Path(__file__).resolve().parents[2] / "shared" / "data"
"""Public recordings, used where a checkout has them beside it."""


def seconds(work, repeats=3):
    """The median of several runs."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return median(times)


def cold_load(source, repeats=5, **settings):
    """Seconds from files to a committed store, with rlfeed's cache empty. The system's page cache is warm for all."""
    os.sync()  # or the kernel writes out the inputs while the clock runs
    times = []
    for _ in range(repeats):
        cache = tempfile.mkdtemp(prefix="rlfeed-bench-")
        times.append(seconds(lambda cache=cache: rlfeed.load(source, cache_dir=cache, **settings), 1))
        shutil.rmtree(cache)
    return median(times)


def rate(draw, steps, duration=0.4):
    """Steps a second of `draw`, an iterator or a function that gives `steps` a call: the median of five spells."""
    call = getattr(draw, "__next__", draw)

    def pull(count):
        for _ in range(count):
            call()

    call()  # a slow first call would make the spells so short that they only empty a queue
    count = 4
    while (took := seconds(lambda count=count: pull(count), 1)) < duration / 4:
        count *= 2
    count = max(1, int(count * duration / took))
    return count * steps / seconds(lambda: pull(count), 5)


def in_new_process(code, python=sys.executable):
    """The last number that `code` prints."""
    done = subprocess.run([python, "-c", code], check=True, capture_output=True, text=True)
    return float(done.stdout.split()[-1])


def show(value, unit):
    if unit == "steps/s":
        return f"{value / 1e6:.3g}M steps/s" if value >= 1e5 else f"{value:,.0f} steps/s"
    return f"{value * 1e3:.3g} ms" if unit == "s" and value < 1 else f"{value:.3g} {unit}"


def compare(work, ours, peer_name, peer, bar=None, unit="s"):
    """A ratio above 1 means that rlfeed is better."""
    ratio = ours / peer if unit == "steps/s" else peer / ours
    verdict = "" if bar is None else f"{bar:.3g}x {'met' if ratio >= bar else 'MISSED'}"
    return f"| {work} | {show(ours, unit)} | {peer_name} {show(peer, unit)} | {ratio:.3g}x | {verdict} |"


def note(work, text, bar="", met=None):
    return f"| {work} | {text} | | | {bar}{'' if met is None else ' met' if met else ' MISSED'} |"
