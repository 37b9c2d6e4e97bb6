"""A loader function. This one rolls out a policy; yours might read a database."""

import gymnasium as gym

from rlfeed.testing import check_loader


def rollouts():
    env = gym.make("CartPole-v1")
    for seed in range(5):
        obs, actions, rewards = [env.reset(seed=seed)[0]], [], []
        terminated = truncated = False
        while not (terminated or truncated):
            actions.append(int(obs[-1][2] > 0))
            new_obs, reward, terminated, truncated, _ = env.step(actions[-1])
            obs.append(new_obs)
            rewards.append(reward)
        # One more observation than actions: the last is where the episode ended.
        yield {"obs": obs, "actions": actions, "rewards": rewards, "terminated": terminated, "truncated": truncated}


episodes = check_loader(rollouts)  # `rlfeed.load(rollouts)`, with checks for the loader's author
print(episodes, next(episodes.batches(32)))
