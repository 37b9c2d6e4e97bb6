"""Helpers shared by the tests and the benchmarks."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rlfeed

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests" / "data"
SHARED = ROOT.parent / "shared" / "data"
LONG = bool(os.environ.get("RLFEED_TEST_LONG"))
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="the public recordings are not beside this checkout")
UNSHARE = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]
needs_namespaces = pytest.mark.skipif(
    sys.platform != "linux" or subprocess.call([*UNSHARE, "true"]), reason="can't make a mount namespace here"
)


def of(episodes, **settings):
    """Episodes from what a loader function would return."""
    return rlfeed.load(lambda: episodes, **settings)


def lengths(episodes):
    return episodes.index["length"].to_pylist()


def endings(episodes):
    return episodes.index["ending"].to_pylist()


def observed(episodes):
    return [episode["obs"].tolist() for episode in episodes]


def joined(batches, name):
    return np.concatenate([batch[name] for batch in batches])


def write_lines(path, *records):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join((r if isinstance(r, str) else json.dumps(r)) + "\n" for r in records))
    return str(path)


def line(obs, **columns):
    """A SampleBatch with these observations, and actions and rewards to go with them."""
    return {"type": "SampleBatch", "obs": obs, "actions": [0] * len(obs), "rewards": [1.0] * len(obs)} | columns


def python(*arguments, check=True, **options):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


def cli(*arguments, **options):
    return python("-m", "rlfeed", *arguments, **options)
