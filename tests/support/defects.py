"""Plants one seeded defect in clean episodes."""

import copy

import numpy as np

import rlfeed
from tests.support import DATA

COLUMNS = ("obs", "actions", "rewards", "new_obs", "terminateds", "truncateds")
KINDS = (
    "not_finite", "foreign_successor", "duplicate_episode", "action_out_of_bounds", "jump", "time_gap",
    "no_successor", "time_limit_as_terminal", "terminal_run", "constant_column", "outlier",
)  # fmt: skip


def clean_pendulum():
    return [{name: episode[name] for name in COLUMNS} for episode in rlfeed.load(DATA / "pendulum.json")]


def planted(clean, kind, seed):
    """A table of steps. The episodes of `clean` must be truncated, and have continuous actions."""
    random, episodes = np.random.default_rng(seed), copy.deepcopy(clean)
    number = int(random.integers(len(episodes) - 1))
    episode, following = episodes[number], episodes[number + 1]
    t = int(random.integers(1, len(episode["rewards"]) - 4))
    if kind == "not_finite":
        episode[random.choice(["actions", "rewards"])][t] = random.choice([np.nan, np.inf])
    elif kind == "foreign_successor":
        episode["new_obs"][-1] = following["obs"][0]
    elif kind == "duplicate_episode":
        episodes.append(episode)
    elif kind == "action_out_of_bounds":
        episode["actions"][t] = random.uniform(2.01, 3)
    elif kind == "jump":
        episode["truncateds"][-1], episode["new_obs"][-1] = False, following["obs"][0]
        episodes[number : number + 2] = [{name: np.concatenate([episode[name], following[name]]) for name in COLUMNS}]
    elif kind == "terminal_run":
        episode["terminateds"][t : t + 3] = True
    elif kind == "outlier":
        episode["rewards"][t] = 10 ** random.uniform(3, 6)
    steps = rlfeed.testing.to_steps(episodes)
    if kind == "time_gap":
        return {name: values[(steps["eps_id"] != number) | (steps["t"] != t)] for name, values in steps.items()}
    if kind == "no_successor":
        del steps["new_obs"]
    elif kind == "time_limit_as_terminal":
        steps["dones"] = steps.pop("truncateds") | steps.pop("terminateds")
    elif kind == "constant_column":
        steps["obs"][:, seed % 3] = steps["new_obs"][:, seed % 3] = 1
    return steps


def found_in(steps):
    return {finding.kind for finding in rlfeed.check(lambda: steps, action_bounds=(-2, 2)).findings}
