"""Writes `written/`: the same episodes through each library's own writer, for the conformance tests.

These libraries don't install beside RLlib, so their files are committed. In an environment of its own:

    pip install torch==2.13.0 "numpy<2" "cython<3" wheel h5py gym==0.26.2 six tqdm
    pip install --no-build-isolation d3rlpy==1.1.1 "numpy<2"
    pip install --no-deps d4rl==1.1 dreamerv2==2.2.0 imitation==0.3.2 isaaclab==2.3.2.post1 \\
        robomimic==0.3.0 stable-baselines==2.10.2
    python tests/data/record_formats.py d3rlpy_v1 d4rl dreamer imitation isaac_lab robomimic stable_baselines

And with d3rlpy 2.8: .venv-d3rlpy/bin/python tests/data/record_formats.py d3rlpy_v2
"""

import importlib
import json
import shutil
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import gym
import h5py
import numpy as np
import torch

WRITTEN = Path(__file__).with_name("written")
SPACE = {width: gym.spaces.Box(-9, 9, (width,)) for width in (2, 3)}
_random = np.random.RandomState(0)
EPISODES = [
    SimpleNamespace(
        states=_random.randn(length + 1, 3).astype("f4"),
        actions=_random.randn(length, 2).astype("f4"),
        rewards=_random.randn(length).astype("f4"),
        terminated=number % 2 == 0,
        last=np.arange(length) == length - 1,
    )
    for number, length in enumerate([5, 2, 9, 3, 4, 2, 6, 3, 2, 5, 7])
]


def only(distribution, folder, module, stubs=()):
    """A library's module without its package's own imports, and with `stubs` for what writing never uses."""
    sys.modules.update({name: mock.MagicMock() for name in stubs})
    package = sys.modules["writer"] = ModuleType("writer")
    package.__path__ = [str(metadata.distribution(distribution).locate_file(folder))]
    return importlib.import_module(f"writer.{module}")


def joined(part):
    return np.concatenate([part(episode) for episode in EPISODES])


class Playback:
    """An environment that plays the episodes again, and the policy that goes with it."""

    observation_space, action_space, number = SPACE[3], SPACE[2], -1

    def reset(self):
        self.number += 1
        self.episode, self.t = EPISODES[self.number % len(EPISODES)], 0
        return self.episode.states[0]

    def act(self, _):
        return self.episode.actions[self.t]

    def step(self, _):
        self.t += 1
        return self.episode.states[self.t], self.episode.rewards[self.t - 1], self.episode.last[self.t - 1], {}

    def close(self):
        pass


def d3rlpy_v1(folder):
    from d3rlpy.dataset import MDPDataset

    columns = [lambda e: e.states[:-1], lambda e: e.actions, lambda e: e.rewards, lambda e: e.last & e.terminated]
    MDPDataset(*map(joined, columns), episode_terminals=joined(lambda e: e.last)).dump(folder / "data.h5")


def d3rlpy_v2(folder):
    from d3rlpy import dataset

    episodes = [dataset.Episode(e.states[:-1], e.actions, e.rewards[:, None], e.terminated) for e in EPISODES]
    with (folder / "data.h5").open("w+b") as stream:
        dataset.create_infinite_replay_buffer(episodes).dump(stream)


def d4rl(folder):
    writer = only("d4rl", "d4rl/utils", "dataset_utils").DatasetWriter()
    for e in EPISODES:
        for step in zip(e.states[:-1], e.actions, e.rewards, e.last, strict=True):
            writer.append_data(*step)
    writer.write_dataset(folder / "data.hdf5")


def dreamer(folder):
    playback = Playback()

    def observe(obs, reward=0.0, done=False, _=None):
        flags = {"is_first": not playback.t, "is_last": done, "is_terminal": done and playback.episode.terminated}
        return {"state": obs, "reward": reward, **flags}

    env = SimpleNamespace(
        act_space={"action": SPACE[2]},
        reset=lambda: observe(playback.reset()),
        step=lambda action: observe(*playback.step(action)),
    )
    replay = only("dreamerv2", "dreamerv2/common", "replay", ["tensorflow"]).Replay(folder)
    driver = only("dreamerv2", "dreamerv2/common", "driver").Driver([env])
    driver.on_reset(replay.add_step)
    driver.on_step(replay.add_step)
    driver.on_episode(lambda _: time.sleep(1))  # a file's name has the second, and then random digits
    driver(lambda obs, state: ({"action": [playback.act(obs)]}, state), episodes=len(EPISODES))


def imitation(folder):
    from imitation.data import types

    rollouts = [types.TrajectoryWithRew(e.states, e.actions, None, e.terminated, e.rewards) for e in EPISODES]
    types.save(folder / "rollouts.npz", rollouts)


def isaac_lab(folder):
    module = only("isaaclab", "isaaclab/source/isaaclab/isaaclab/utils/datasets", "hdf5_dataset_file_handler")
    handler = module.HDF5DatasetFileHandler()
    handler.create(str(folder / "demos.hdf5"), "Playback")
    for e in EPISODES:
        episode = module.EpisodeData()
        episode.add("initial_state/robot/pose", torch.zeros(7))
        for obs, action in zip(e.states[:-1], e.actions, strict=True):
            episode.add("obs", torch.from_numpy(obs))
            episode.add("actions", torch.from_numpy(action))
        episode.success = e.terminated
        episode.pre_export()
        handler.write_episode(episode)
    handler.close()


def robomimic(folder):
    script = only(
        "robomimic", "robomimic/scripts", "dataset_states_to_obs", ["robomimic.algo", "robomimic.utils.log_utils"]
    )
    playback, env = Playback(), mock.Mock(spec=script.EnvBase)
    env.serialize.return_value = {"type": 2}
    env.reset.side_effect = playback.reset
    env.step.side_effect = lambda action: ({"state": playback.step(action)[0]}, None, None, None)
    env.get_reward.side_effect = lambda: playback.episode.rewards[playback.t - 1]
    env.is_success.side_effect = lambda: {"task": playback.episode.last[playback.t - 1] and playback.episode.terminated}

    def reset_to(simulator):
        playback.t = int(simulator["states"][0])
        return {"state": playback.episode.states[playback.t]}

    env.reset_to.side_effect = reset_to
    with tempfile.NamedTemporaryFile() as states:
        with h5py.File(states.name, "w") as file:
            for number, e in enumerate(EPISODES):
                file[f"data/demo_{number}/states"] = np.arange(len(e.actions))[:, None]
                file[f"data/demo_{number}/actions"] = e.actions
            file["data"].attrs["env_args"] = json.dumps({"type": 2})
        options = dict.fromkeys(
            ["n", "shaped", "camera_names", "camera_height", "camera_width", "copy_rewards", "copy_dones", "compress"]
        )
        options |= {"dataset": states.name, "output_name": folder / "demos.hdf5", "done_mode": 0}
        with mock.patch.object(script.EnvUtils, "create_env_for_data_processing", return_value=env):
            script.dataset_states_to_obs(SimpleNamespace(exclude_next_obs=False, **options))
    script.FileUtils.create_hdf5_filter_key(folder / "demos.hdf5", ["demo_1"], "valid")


def stable_baselines(folder):
    stubs = ["cv2", *(f"stable_baselines{name}" for name in ("", ".common", ".common.base_class", ".common.vec_env"))]
    module = only("stable-baselines", "stable_baselines/gail/dataset", "record_expert", stubs)
    module.BaseRLModel = module.VecEnv = module._UnvecWrapper = type("Unused", (), {})
    playback = Playback()
    module.generate_expert_traj(playback.act, str(folder / "expert.npz"), playback, n_episodes=len(EPISODES))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        shutil.rmtree(WRITTEN / name, ignore_errors=True)
        (WRITTEN / name).mkdir(parents=True)
        globals()[name](WRITTEN / name)
    truth = [
        {"obs": e.states[:-1], "actions": e.actions, "rewards": e.rewards, "new_obs": e.states[1:]}
        | {"terminateds": e.last & e.terminated, "truncateds": e.last & (not e.terminated)}
        for e in EPISODES
    ]
    (WRITTEN / "episodes.json").write_text(json.dumps(truth, default=np.ndarray.tolist) + "\n")
