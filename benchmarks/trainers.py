"""RLlib's BC through `with_data` beside its own input pipeline, and policies judged in their environments."""

import time

import gymnasium as gym
import ray.data
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.marwil import MARWILConfig

import rlfeed
from benchmarks import data
from benchmarks.timing import RECORDED, compare, note
from rlfeed.testing import local_ray
from rlfeed.trainers.rllib import with_data

BATCH = 1024
SPACES = {"observation_space": gym.spaces.Box(-9, 9, (17,)), "action_space": gym.spaces.Box(-9, 9, (6,))}


def timed(config, seconds=8):
    """Seconds from the built algorithm to its first result, then steps a second, and the algorithm."""
    algorithm = config.build_algo()
    start = time.perf_counter()
    algorithm.train()
    first, iterations = time.perf_counter(), 0
    while (spent := time.perf_counter() - first) < seconds:
        algorithm.train()
        iterations += 1
    return first - start, iterations * config.dataset_num_iters_per_learner * BATCH / spent, algorithm


def speed(folder):
    table = data.steps(100_000)
    rlfeed.load(lambda: table).export(path := str(folder / "steps"), "parquet")
    base = BCConfig().environment(**SPACES).training(train_batch_size_per_learner=BATCH).debugging(seed=0)
    stock, ours = {}, {}
    for updates in (1, 20):
        config = base.copy().offline_data(dataset_num_iters_per_learner=updates)
        with local_ray(2, log_to_driver=False):
            *ours[updates], algorithm = timed(with_data(config, path))
            share = algorithm.learner_group._learner._batches.seconds / 8
    ray.data.DataContext.get_current().enable_progress_bars = False
    for name, updates, window in (("streaming", 1, 45), ("materialised", 1, 8), ("materialised", 20, 8)):
        options = {"dataset_num_iters_per_learner": updates, "materialize_mapped_data": name == "materialised"}
        with local_ray(6, log_to_driver=False):
            # Streaming needs a window of several epochs: it serves a burst, and then waits.
            stock[name, updates] = timed(base.copy().offline_data(input_=[path], **options), window)
        work, bar = f"BC, iterations of {updates} x {BATCH:,} steps", 25 if name == "streaming" else 2
        yield compare(work, ours[updates][1], name, stock[name, updates][1], bar, "steps/s")
    yield compare("First update after the build", ours[1][0], "streaming", stock["streaming", 1][0], 10)
    yield note("The learner's time spent on data", f"{share:.1%}", "under 5%", share < 0.05)


def learning():
    runs = [
        ("BC on CartPole", BCConfig, "cartpole/large.json", 500, False, 197),
        ("MARWIL on CartPole", MARWILConfig, "cartpole/large.json", 500, False, 197),
        ("BC on the Pendulum expert", BCConfig, "pendulum/pendulum_expert_sac_50eps.zip", 4000, True, -250),
        ("BC on the Pendulum replay", BCConfig, "pendulum/pendulum_replay_v1.1.0.zip", 4000, False, -250),
    ]
    for name, kind, path, updates, normalized, bar in runs:
        episodes = rlfeed.load(RECORDED / "rllib" / path)
        config = (
            kind()
            .environment("CartPole-v1" if "CartPole" in name else "Pendulum-v1")
            .training(train_batch_size_per_learner=BATCH, lr=8e-4)
            .offline_data(dataset_num_iters_per_learner=updates, actions_in_input_normalized=normalized)
            .evaluation(evaluation_interval=1, evaluation_duration=30, evaluation_config={"explore": False})
            .debugging(seed=0)
        )
        with local_ray(2, log_to_driver=False):
            found = with_data(config, episodes).build_algo().train()["evaluation"]["env_runners"]["episode_return_mean"]
        yield note(
            f"{name}, {updates:,} updates",
            f"return {found:.0f} (data {episodes.returns.mean():.0f})",
            f"{bar}",
            found >= bar,
        )


def run(folder):
    yield from speed(folder)
    if RECORDED.exists():
        yield from learning()
