"""Records the sample data in this folder from real Gymnasium environments: python tests/data/record.py"""

import tempfile
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from ray.rllib.offline import JsonWriter
from ray.rllib.policy.sample_batch import SampleBatch

HERE = Path(__file__).parent


def balance(obs, random):
    """Pushes the cart under the pole, and at random one time in four."""
    return int(random.integers(2) if random.random() < 0.25 else obs[2] + 0.5 * obs[3] + 0.05 * obs[1] > 0)


def swing_up(obs, random):
    """Pumps energy into the pendulum, and holds it once it is near the top."""
    angle, speed = np.arctan2(obs[1], obs[0]), obs[2]
    energy = speed**2 / 2 + 15 * (obs[0] - 1)
    torque = -10 * angle - 2 * speed if obs[0] > 0.85 else -0.5 * speed * energy
    return np.clip([torque + random.normal(0, 0.1)], -2, 2).astype(np.float32)


def record(name, policy, episodes, max_steps):
    env, random, rows = gym.make(name, max_episode_steps=max_steps), np.random.default_rng(0), []
    for episode in range(episodes):
        obs, _ = env.reset(seed=episode)
        for t in range(max_steps):
            action = policy(obs, random)
            new_obs, reward, terminated, truncated, _ = env.step(action)
            rows.append((obs, action, np.float32(reward), new_obs, terminated, truncated, 7000 + episode, t))
            obs = new_obs
            if terminated or truncated:
                break
    names = ("obs", "actions", "rewards", "new_obs", "terminateds", "truncateds", "eps_id", "t")
    return {name: np.array(values) for name, values in zip(names, zip(*rows, strict=True), strict=True)}


def as_json(steps, per_line):
    with tempfile.TemporaryDirectory() as folder:
        writer = JsonWriter(folder)
        for start in range(0, len(steps["t"]), per_line):
            writer.write(SampleBatch({name: values[start : start + per_line] for name, values in steps.items()}))
        return next(Path(folder).iterdir()).read_text()


def main():
    (HERE / "pendulum.json").write_text(as_json(record("Pendulum-v1", swing_up, 12, 200), 600))
    steps = record("CartPole-v1", balance, 16, 120)
    with zipfile.ZipFile(HERE / "cartpole.zip", "w") as archive:
        archive.writestr(zipfile.ZipInfo("cartpole.json"), as_json(steps, 100), zipfile.ZIP_DEFLATED)
    # The same steps, as a user's own table.
    table = {f"state_{n}": values for n, values in enumerate(steps["obs"].T)}
    table |= {"push": steps["actions"], "gain": steps["rewards"], "alive": ~steps["terminateds"]}
    table |= {"timeout": steps["truncateds"], "run": steps["eps_id"], "tick": steps["t"]}
    pq.write_table(pa.table(table), HERE / "cartpole.parquet")


if __name__ == "__main__":
    main()
