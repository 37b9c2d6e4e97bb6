"""Behaviour cloning with RLlib, on the data that a config file names."""

from pathlib import Path

from ray.rllib.algorithms.bc import BCConfig

from rlfeed.testing import local_ray
from rlfeed.trainers.rllib import with_data

config = (
    BCConfig()
    .environment("CartPole-v1")
    .training(train_batch_size_per_learner=512, lr=1e-3)
    .offline_data(dataset_num_iters_per_learner=100)
    .evaluation(evaluation_interval=3, evaluation_duration=5, evaluation_config={"explore": False})
    .debugging(seed=0)
)
with local_ray():
    algorithm = with_data(config, Path(__file__).parents[1] / "configs/zip.yaml").build_algo()
    for _ in range(3):
        result = algorithm.train()
    print("mean return:", result["evaluation"]["env_runners"]["episode_return_mean"])
