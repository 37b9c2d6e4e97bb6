"""Fitted Q-iteration with XGBoost's external-memory iterator, which holds one batch at a time."""

import tempfile
from pathlib import Path

import numpy as np
import xgboost

import rlfeed

ACTIONS, GAMMA = (0, 1), 0.95
episodes = rlfeed.load(Path(__file__).parents[1] / "configs/zip.yaml")


def values(model, obs):
    return np.stack([model.inplace_predict(np.column_stack([obs, np.full(len(obs), a)])) for a in ACTIONS], axis=1)


class Targets(xgboost.DataIter):
    def __init__(self, model, folder):
        super().__init__(cache_prefix=f"{folder}/pages")
        self.model, self.feed = model, episodes.batches(512, shuffle=False)

    def reset(self):
        self.feed.seek(0)

    def next(self, input_data):
        if (batch := next(self.feed, None)) is None:
            return False
        future = 0 if self.model is None else values(self.model, batch["new_obs"]).max(axis=1)
        label = batch["rewards"] + GAMMA * ~batch["terminateds"] * future
        input_data(data=np.column_stack([batch["obs"], batch["actions"]]), label=label)
        return True


model = None
with tempfile.TemporaryDirectory() as folder:
    for _ in range(10):
        model = xgboost.train({"max_depth": 5}, xgboost.ExtMemQuantileDMatrix(Targets(model, folder)), 20)
print("value of a first state:", values(model, episodes[0]["obs"][:1]).max())
