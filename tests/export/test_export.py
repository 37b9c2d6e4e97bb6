import h5py
import minari
import numpy as np
import pytest

import rlfeed
from rlfeed.testing import assert_same_episodes, make_episodes, to_steps
from tests.support import DATA, joined, lengths, of, python, writers

TARGETS = {"parquet": "out", "json": "out.json", "minari": "out-v0", "d4rl": "out.hdf5"}
SPACES = [
    {},
    {"obs": ((4, 4, 3), np.uint8), "actions": 3},
    {"obs": {"a": (2,), "b": {"c": 4}}, "actions": {"x": (1,), "y": 2}},
]


@pytest.mark.parametrize("spaces", SPACES)
@pytest.mark.parametrize("to", TARGETS)
def test_a_view_comes_back_the_same(to, spaces, tmp_path):
    made = make_episodes([4, 1, 6, 3], **spaces)
    made[0]["rewards"][0] = np.nan
    assert of(made)[[2, 0, 1]].export(tmp_path / TARGETS[to], to) == []
    assert_same_episodes(rlfeed.load(tmp_path / TARGETS[to]), [made[2], made[0], made[1]])
    with pytest.raises(rlfeed.ConfigError, match="exists"):
        of(made).export(tmp_path / TARGETS[to], to)


@pytest.mark.parametrize("to", TARGETS)
def test_to_s3(to, bucket):
    made, url = make_episodes(), f"{bucket.url}/{TARGETS[to]}"
    of(made).export(url, to, storage_options=bucket.options)
    assert_same_episodes(rlfeed.load(url, storage_options=bucket.options), made)


def test_minari_reads_it(tmp_path, monkeypatch):
    made = make_episodes([4, 2], obs={"a": (2,), "image": ((32, 32, 3), np.uint8)}, actions=[3, (2,)])
    of([episode | {"cost": episode["rewards"]} for episode in made]).export(tmp_path / "mine-v0", "minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    dataset = minari.load_dataset("mine-v0")
    assert (dataset.total_episodes, dataset.total_steps) == (2, 6)
    for theirs, ours in zip(dataset, made, strict=True):
        np.testing.assert_equal((theirs.observations, theirs.actions), (writers.states(ours), ours["actions"]))
        np.testing.assert_equal((theirs.infos["cost"], theirs.truncations), (ours["rewards"], ours["truncateds"]))
        assert dataset.action_space.contains((theirs.actions[0][0], theirs.actions[1][0]))


def test_h5py_reads_it(tmp_path):
    steps = to_steps(make_episodes())
    of(steps).export(tmp_path / "a.hdf5", "d4rl")
    with h5py.File(tmp_path / "a.hdf5") as file:
        for theirs, ours in {
            "next_observations": "new_obs",
            "terminals": "terminateds",
            "timeouts": "truncateds",
        }.items():
            np.testing.assert_array_equal(file[theirs], steps[ours])


STOCK = """
import sys
from rlfeed.cluster.connection import start_local
start_local(num_cpus=6)
sys.modules["rlfeed"] = None
import gymnasium
from ray.rllib.algorithms.bc import BCConfig
env = gymnasium.make("CartPole-v1")
config = BCConfig().environment("CartPole-v1", observation_space=env.observation_space, action_space=env.action_space)
new = config.copy().offline_data(input_=[sys.argv[1]], dataset_num_iters_per_learner=1)
print(new.training(train_batch_size_per_learner=64).build_algo().train()["learners"]["default_policy"]["policy_loss"])
old = config.api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
result = old.offline_data(input_=sys.argv[2]).build_algo().train()
print(result["info"]["learner"]["default_policy"]["learner_stats"]["policy_loss"])
"""


def test_stock_rllib_trains_on_it(tmp_path):
    from ray.rllib.offline import JsonReader

    episodes = rlfeed.load(DATA / "cartpole.zip")
    episodes.export(tmp_path / "parquet", "parquet")
    episodes.export(tmp_path / "json", "json")
    np.testing.assert_array_equal(
        joined(JsonReader(str(tmp_path / "json")).read_all_files(), "new_obs"), joined(episodes, "new_obs")
    )
    printed = python("-c", STOCK, tmp_path / "parquet", tmp_path / "json").stdout.splitlines()
    assert [float(text) for text in printed if text.startswith("0.")] == pytest.approx([0.69, 0.69], abs=0.1)


@pytest.mark.parametrize(
    ("to", "losses", "kept"),
    [
        ("parquet", ["successor"], [2, 1]),
        ("minari", ["'name'", "successor"], [2, 1]),
        ("d4rl", ["'name'", "unfinished"], [3, 2]),
    ],
)
def test_what_a_target_cant_hold_is_named_first(to, losses, kept, tmp_path):
    episodes = of(
        {"obs": range(5), "actions": [0] * 5, "rewards": [1] * 5, "eps_id": [0, 0, 0, 1, 1], "name": list("abcde")}
    )
    with pytest.raises(rlfeed.ConfigError, match="(?s)" + ".*".join(losses)):
        episodes.export(tmp_path / TARGETS[to], to)
    assert not list(tmp_path.iterdir())
    assert len(episodes.export(tmp_path / TARGETS[to], to, allow_loss=True)) == len(losses)
    assert lengths(rlfeed.load(tmp_path / TARGETS[to])) == kept


@pytest.mark.parametrize("to", ["d4rl", "minari"])
def test_a_column_that_an_info_would_overwrite_is_named(to, tmp_path):
    episodes = of([made | {"cost": made["rewards"], "infos": {"cost": -made["rewards"]}} for made in make_episodes()])
    with pytest.raises(rlfeed.ConfigError, match="'cost' is left out"):
        episodes.export(tmp_path / TARGETS[to], to)


def test_bytes_in_json_and_tuples_in_d4rl_come_back(tmp_path):
    made = make_episodes([2], obs=[3, (2,)])
    of([made[0] | {"jpeg": [b"\xff\xd8", b"\0"]}]).export(tmp_path / "a.json", "json")
    assert rlfeed.load(tmp_path / "a.json")[0]["jpeg"].tolist() == [b"\xff\xd8", b"\0"]
    of(made).export(tmp_path / "a.hdf5", "d4rl")
    assert_same_episodes(rlfeed.load(tmp_path / "a.hdf5"), made)
