"""What store-v1 holds. This script wrote it once, and must never write it again."""

import json
import os
import tempfile
from pathlib import Path

import numpy as np

import rlfeed
from rlfeed.batch import unbatch


def expected():
    episodes = []
    for number, length in enumerate((3, 1, 4, 2)):
        t = np.arange(length + 1) + 10 * number
        states = {"pos": np.stack([t, t / 4], axis=1).astype("f4"), "seen": t % 2 == 0}
        episodes.append(
            {
                "obs": {name: values[:-1] for name, values in states.items()},
                "new_obs": {name: values[1:] for name, values in states.items()},
                "actions": (t[:-1] % 3, np.stack([t[:-1] * 0.1] * 2, axis=1)),
                "rewards": t[:-1] * (0.5 if number < 3 else 0.1),
                "terminateds": (t[1:] == t[-1]) & (number == 0),
                "truncateds": (t[1:] == t[-1]) & (number in (1, 2)),
                "name": np.array([f"step {n}" for n in t[:-1]]),
                "infos": np.array([{"n": [int(n)]} for n in t[:-1]]),
            }
        )
    return episodes


if __name__ == "__main__":
    rows = [row | {"eps_id": f"e{n}", "t": t + 1} for n, e in enumerate(expected()) for t, row in enumerate(unbatch(e))]
    out = Path(__file__).resolve().with_name("store-v1")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        # Two versions: the second is compressed, and continues an episode of the first.
        for number, part in enumerate((rows[:6], rows[6:])):
            lines = (json.dumps(row, default=lambda value: value.tolist()) + "\n" for row in part)
            Path(f"{number}.json").write_text("".join(lines))
            rlfeed.shard(".", out, compress=bool(number))
