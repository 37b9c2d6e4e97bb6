"""Behaviour cloning in a plain PyTorch loop."""

from pathlib import Path

import torch

import rlfeed
from rlfeed.trainers.torch import BatchDataset

torch.manual_seed(0)
train, valid = rlfeed.load(Path(__file__).parents[1] / "tests/data/pendulum.json").split(0.8)
stats = train.stats(["obs"])
policy = torch.nn.Sequential(torch.nn.Linear(3, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
optimizer = torch.optim.Adam(policy.parameters(), lr=1e-2)


def error(batch):
    return torch.nn.functional.mse_loss(policy(batch["obs"]), batch["actions"])


(held_out,) = BatchDataset(valid, valid.num_steps, normalize=stats)
print("error before:", error(held_out).item())
batches = BatchDataset(train, 128, normalize=stats)
for _epoch in range(40):
    for batch in batches:
        optimizer.zero_grad()
        error(batch).backward()
        optimizer.step()
print("error after:", error(held_out).item())
