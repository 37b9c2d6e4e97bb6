"""Writes d3rlpy_picks.json with d3rlpy's own pickers: .venv-d3rlpy/bin/python tests/data/record_d3rlpy.py"""

import json
from pathlib import Path

import numpy as np
from d3rlpy import dataset

random = np.random.default_rng(0)
episodes = [
    dataset.Episode(*(random.integers(1, 99, (length, width)).astype("f4") for width in (2, 1, 1)), terminated)
    for length, terminated in ((5, True), (6, False), (2, True))
]
picks = {
    "episodes": [
        {"obs": e.observations, "actions": e.actions, "rewards": e.rewards, "terminated": e.terminated}
        for e in episodes
    ]
}
pickers = {
    "basic": dataset.BasicTransitionPicker(),
    "3 steps": dataset.MultiStepTransitionPicker(3, 0.9),
    "3 frames": dataset.FrameStackTransitionPicker(3),
}
names = {
    "obs": "observation",
    "actions": "action",
    "rewards": "reward",
    "new_obs": "next_observation",
    "terminateds": "terminal",
}
for kind, picker in pickers.items():
    picked = [picker(e, t) for e in episodes for t in range(e.transition_count)]
    picks[kind] = {ours: [getattr(transition, theirs) for transition in picked] for ours, theirs in names.items()}
sliced = [dataset.BasicTrajectorySlicer()(e, t, 4) for e in episodes for t in range(e.size())]
names = {"obs": "observations", "actions": "actions", "returns_to_go": "returns_to_go", "mask": "masks"}
picks["windows"] = {ours: [getattr(window, theirs) for window in sliced] for ours, theirs in names.items()}
Path(__file__).with_name("d3rlpy_picks.json").write_text(json.dumps(picks, default=lambda array: array.tolist()))
