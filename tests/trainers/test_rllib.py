import os
import shutil

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.cql import CQLConfig
from ray.rllib.algorithms.iql import IQLConfig
from ray.rllib.algorithms.marwil import MARWILConfig
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from ray.rllib.utils.spaces.space_utils import unsquash_action

import rlfeed
from rlfeed.testing import make_episodes
from rlfeed.trainers.rllib import with_data
from tests.support import DATA, line, of, python, s3, write_lines

pytestmark = [pytest.mark.usefixtures("ray"), pytest.mark.filterwarnings("ignore")]
OLD = {"enable_rl_module_and_learner": False, "enable_env_runner_and_connector_v2": False}
CARTPOLE, PENDULUM = DATA / "cartpole.zip", DATA / "pendulum.json"
CONFIGS = {"bc": BCConfig, "marwil": MARWILConfig, "cql": lambda: CQLConfig().training(lr=None), "iql": IQLConfig}
LSTM = DefaultModelConfig(use_lstm=True, max_seq_len=10, lstm_cell_size=8)


def small(name="bc", env=None, old=False, **spaces):
    config = CONFIGS[name]().environment(env, **spaces).debugging(seed=0)
    config.reporting(
        min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=0, min_train_timesteps_per_iteration=0
    )
    return (
        config.api_stack(**OLD).training(train_batch_size=60)
        if old
        else config.training(train_batch_size_per_learner=60)
    )


@pytest.fixture
def build():
    built = []

    def build(config, source=None, **settings):
        built.append((config if source is None else with_data(config, source, **settings)).build_algo())
        return built[-1]

    yield build
    for algorithm in built:
        algorithm.stop()


def next_batches(algorithm):
    """Each learner's next batch."""
    results = algorithm.learner_group.foreach_learner(lambda learner: next(learner._batches))
    return [result.get() for result in results]


def loss(algorithm):
    return algorithm.train()["learners"]["default_policy"]["total_loss"]


def read(algorithm):
    return algorithm.env_runner.input_reader.next()


@pytest.mark.parametrize("learners", [0, 1, 2])
@pytest.mark.parametrize("name", CONFIGS)
def test_each_algorithm_trains_and_restores_its_place(name, learners, build, tmp_path):
    algorithm = build(small(name, "Pendulum-v1").learners(num_learners=learners), PENDULUM)
    assert np.isfinite(loss(algorithm))
    algorithm.save(str(tmp_path))
    expected = [batch["obs"].tolist() for batch in next_batches(algorithm)]
    assert len({tuple(obs) for own in expected for obs in own}) == 60 * max(1, learners)
    algorithm.train()
    algorithm.restore(str(tmp_path))
    assert [batch["obs"].tolist() for batch in next_batches(algorithm)] == expected


@pytest.mark.parametrize("name", ["bc", "marwil"])
@pytest.mark.parametrize("updates", [1, 3])
def test_discrete_actions_and_a_new_algorithm_from_a_checkpoint(name, updates, build, tmp_path):
    algorithm = build(small(name).debugging(seed=None).offline_data(dataset_num_iters_per_learner=updates), CARTPOLE)
    algorithm.train()
    restored = Algorithm.from_checkpoint(algorithm.save_to_path(str(tmp_path)))
    assert loss(restored) == pytest.approx(loss(algorithm), rel=1e-3)
    assert next_batches(restored)[0]["obs"].tolist() == next_batches(algorithm)[0]["obs"].tolist()
    restored.stop()


class Doubling(ConnectorV2):
    """Doubles each observation, or with `rewards` each reward."""

    def __init__(self, *spaces, rewards=False):
        super().__init__(*spaces)
        self.rewards = rewards

    def __call__(self, *, episodes, batch, **_):
        for episode in episodes:
            buffer = episode.rewards if self.rewards else episode.observations
            buffer.data = buffer.data * 2
        return batch


def counting():
    """Observation t, and reward 1, for 25 steps."""
    return of(
        [{"obs": np.arange(26.0)[:, None], "actions": np.arange(25) % 2, "rewards": np.ones(25), "terminated": True}]
    )


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("connector", [False, True])
def test_true_returns_real_windows_and_users_connectors(recurrent, connector, build):
    config = small("marwil").training(gamma=0.9).rl_module(model_config=LSTM if recurrent else {})
    algorithm = build(config.learners(learner_connector=Doubling if connector else None), counting())
    assert np.isfinite(loss(algorithm))
    (batch,) = next_batches(algorithm)
    t, real = batch["obs"][..., 0].numpy() / (1 + connector), batch["loss_mask"].numpy() if recurrent else slice(None)
    np.testing.assert_allclose(batch["value_targets"].numpy()[real], (1 - 0.9 ** (25 - t[real])) * 10, rtol=1e-5)
    if recurrent:
        assert (t == t[:, :1] + np.arange(10))[real].all()
        assert batch["seq_lens"].tolist() == np.minimum(25 - t[:, 0], 10).tolist()


def test_bc_with_an_lstm(build):
    assert np.isfinite(loss(build(small("bc", "CartPole-v1").rl_module(model_config=LSTM), CARTPOLE)))


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize(
    ("normalized", "normalize", "expected"), [(False, True, 1.0), (True, True, 10), (False, False, 10)]
)
def test_actions_are_scaled_exactly_once(old, normalized, normalize, expected, build):
    config = small(
        old=old, observation_space=Box(0, 1, (1,)), action_space=Box(0, 10, (1,)), normalize_actions=normalize
    )
    data = of({"obs": np.zeros((5, 1)), "actions": np.full((5, 1), 10.0), "rewards": np.zeros(5)})
    algorithm = build(config.offline_data(actions_in_input_normalized=normalized), data)
    algorithm.train()
    assert set((read(algorithm) if old else next_batches(algorithm)[0])["actions"].ravel().tolist()) == {expected}


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("space", [None, Box(0, np.inf, (2,)), Box(np.float32([0, 3]), np.float32([8, 3]))])
def test_unbounded_and_fixed_actions_come_back_from_the_policys_range(old, space, build):
    data = of({"obs": np.zeros((5, 1)), "actions": np.tile([6.0, 3.0], (5, 1)), "rewards": np.zeros(5)})
    algorithm = build(small(old=old, action_space=space), data)
    algorithm.train()
    action = np.asarray((read(algorithm) if old else next_batches(algorithm)[0])["actions"][0])
    assert unsquash_action(action, algorithm.config.action_space).tolist() == [6, 3]


@pytest.mark.parametrize("old", [False, True])
def test_an_environment_that_comes_late_or_only_for_evaluation(old, build):
    with pytest.raises(rlfeed.ConfigError, match="chosen after"):
        build(with_data(small(old=old), PENDULUM).environment("Pendulum-v1"))
    build(with_data(small(old=old), CARTPOLE).environment("CartPole-v1")).train()
    config = small(old=old).evaluation(evaluation_config={"env": "Pendulum-v1"})
    assert with_data(config, PENDULUM).action_space == Box(-2, 2, (1,))


def test_what_would_train_on_wrong_numbers_is_refused(build):
    with pytest.raises(rlfeed.ConfigError, match="n_step"):
        with_data(small("cql", "Pendulum-v1").training(n_step=3), PENDULUM)
    with pytest.raises(rlfeed.ConfigError, match="within bounds"):
        with_data(small("cql"), PENDULUM)
    with pytest.raises(rlfeed.ConfigError, match="continuous"):
        with_data(small("iql", "CartPole-v1"), CARTPOLE)
    with pytest.raises(rlfeed.ConfigError, match="changes the rewards"):
        build(
            small("marwil").learners(learner_connector=lambda *spaces: Doubling(*spaces, rewards=True)), counting()
        ).train()


@pytest.mark.parametrize("old", [False, True])
def test_data_that_doesnt_fit_is_refused_with_both_shapes(old, build):
    with pytest.raises(rlfeed.DataError, match=r"\(3,\).*\(4,\)"):
        build(small(env="CartPole-v1", old=old), PENDULUM)
    with pytest.raises(rlfeed.DataError, match=r"episode 0: 'actions' is [234], .*Discrete\(2\)"):
        build(small(env="CartPole-v1", old=old), of(make_episodes([50], actions=5)))


def steps(**columns):
    return of({"obs": np.zeros((4, 2)), "actions": [0, 1, 1, 0], "rewards": np.ones(4)} | columns)


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize(
    ("name", "values"),
    [("actions", [0, 1, 0.5, 1]), ("rewards", [0, 1, np.nan, 1]), ("obs", [[0, 0], [0, 0], [0, np.inf], [0, 0]])],
)
def test_values_that_would_spoil_training_are_refused_with_their_place(old, name, values, build):
    with pytest.raises(rlfeed.DataError, match=f"row 3: '{name}' is"):
        build(small("marwil", old=old, action_space=Discrete(2)), steps(**{name: values}))


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize(
    ("columns", "given", "space"),
    [
        ({"actions": np.uint8([0, 1, 2, 0])}, False, Discrete(3)),
        ({"actions": [True, False] * 2, "when": np.arange(4).astype("M8[s]")}, False, Discrete(2)),
        ({"actions": [[0], [1]] * 2}, False, Discrete(2)),
        ({"actions": [[0, 2], [1, 0]] * 2}, False, MultiDiscrete([2, 3])),
        ({"actions": [0.5] * 4, "obs": np.zeros((4, 42, 42, 3), np.uint8)}, True, Box(-1, 1, (1,))),
    ],
)
def test_usual_types_of_columns_train(old, columns, given, space, build):
    algorithm = build(small("marwil", old=old, action_space=space if given else None), steps(**columns))
    result = algorithm.train()
    figures = (
        result["info"]["learner"]["default_policy"]["learner_stats"] if old else result["learners"]["default_policy"]
    )
    assert (algorithm.config.action_space, bool(np.isfinite(figures["policy_loss"]))) == (space, True)


def test_bc_learns_the_datas_actions_in_the_environments_units(build):
    config = small(env="Pendulum-v1").training(train_batch_size_per_learner=256, lr=2e-3)
    algorithm = build(config.offline_data(dataset_num_iters_per_learner=500), PENDULUM)
    algorithm.train()
    batch = next(rlfeed.load(PENDULUM).batches(2400))
    outputs = algorithm.learner_group._learner.module["default_policy"].forward_inference(
        {"obs": torch.from_numpy(batch["obs"])}
    )
    torques = unsquash_action(outputs["action_dist_inputs"][:, :1].detach().numpy(), algorithm.config.action_space)
    assert np.polyfit(torques[:, 0], batch["actions"][:, 0], 1)[0] == pytest.approx(1, abs=0.25)


def test_marwil_learns(build):
    config = small("marwil", "CartPole-v1").training(train_batch_size_per_learner=512, lr=1e-3)
    config.evaluation(evaluation_interval=1, evaluation_duration=5, evaluation_config={"explore": False})
    result = build(config.offline_data(dataset_num_iters_per_learner=400), CARTPOLE).train()
    assert result["evaluation"]["env_runners"]["episode_return_mean"] > 120


def test_tune_with_relative_paths_and_a_moved_experiment(tmp_path, monkeypatch):
    monkeypatch.chdir(DATA)
    config = with_data(small(env="CartPole-v1"), "cartpole.zip")
    run = tune.RunConfig("bc", str(tmp_path / "here"), stop={"training_iteration": 2}, verbose=0)
    assert not tune.Tuner("BC", param_space=config, run_config=run).fit().errors
    monkeypatch.chdir(tmp_path)
    shutil.move("here", "there")
    (result,) = tune.Tuner.restore(str(tmp_path / "there/bc"), "BC").get_results()
    restored = Algorithm.from_checkpoint(result.checkpoint.path)
    restored.train()
    assert restored.learner_group._learner._batches.feed.position == 3 * 60
    restored.stop()


RESTORE = """
import sys
from ray.rllib.algorithms.algorithm import Algorithm
from rlfeed.testing import local_ray
with local_ray():
    print(Algorithm.from_checkpoint(sys.argv[1]).train()["training_iteration"])
"""


@pytest.mark.parametrize("loaded", [False, True])
def test_credentials_reach_a_trial_but_not_its_files(loaded, bucket, tmp_path):
    url, settings = f"{bucket.url}/store", {"storage_options": bucket.options}
    rlfeed.shard(CARTPOLE, url, **settings)
    config = small(env="CartPole-v1")
    config = with_data(config, rlfeed.load(url, **settings)) if loaded else with_data(config, url, **settings)
    run = tune.RunConfig("bc", str(tmp_path), stop={"training_iteration": 1}, verbose=0)
    (result,) = tune.Tuner("BC", param_space=config, run_config=run).fit()
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert (bucket.url.encode() in written, s3.SECRET.encode() in written) == (True, False)
    assert s3.SECRET.encode().hex().encode() not in written  # as Tune keeps pickles in JSON
    if not loaded:
        done = python("-c", RESTORE, result.checkpoint.path, env=os.environ | bucket.environment)
        assert done.stdout.split()[-1] == "2"


class TestOldStack:
    def test_by_class_path_with_shards(self, build):
        config = small("marwil", "CartPole-v1", old=True).env_runners(num_env_runners=2).training(train_batch_size=4000)
        algorithm = build(
            config.offline_data(input_="rlfeed.trainers.rllib.FeedReader", input_config={"paths": str(CARTPOLE)})
        )
        algorithm.train()
        batches = algorithm.env_runner_group.foreach_env_runner(
            lambda worker: worker.input_reader.next(), local_env_runner=False
        )
        assert all(isinstance(batch, SampleBatch) and batch.count >= 2000 for batch in batches)
        assert sorted([*set(batches[0]["eps_id"]), *set(batches[1]["eps_id"])]) == list(range(16))
        with pytest.raises(rlfeed.ConfigError, match="no shard"):
            read(algorithm)

    def test_marwil_gets_whole_returns(self, build):
        batch = read(build(small("marwil", old=True).training(gamma=0.9), counting()))
        np.testing.assert_allclose(batch["advantages"], (1 - 0.9 ** (25 - batch["t"])) * 10, rtol=1e-5)

    def test_nested_spaces_are_preprocessed(self, build):
        obs, actions = Dict({"a": Discrete(3), "b": Box(-1, 1, (2,))}), Tuple([Discrete(2), Box(0, 4, (1,))])
        made = make_episodes([9], obs=obs, actions=actions)
        algorithm = build(small(old=True, observation_space=obs, action_space=actions), of(made))
        algorithm.train()
        batch = read(algorithm)
        np.testing.assert_array_equal(
            batch["obs"][:9], np.column_stack([np.eye(3)[made[0]["obs"]["a"]], made[0]["obs"]["b"]])
        )
        np.testing.assert_allclose(batch["actions"][:9, 1:], made[0]["actions"][1] / 2 - 1, atol=1e-6)

    def test_a_checkpoint_keeps_the_place(self, build, tmp_path):
        algorithm = build(small("cql", "Pendulum-v1", old=True).debugging(seed=None), PENDULUM)
        algorithm.train()
        algorithm.save(str(tmp_path))
        restored = Algorithm.from_checkpoint(str(tmp_path))
        restored.train(), algorithm.train()
        assert [read(restored)["eps_id"][0] for _ in range(9)] == [read(algorithm)["eps_id"][0] for _ in range(9)]
        restored.stop()

    def test_several_policies(self, build, tmp_path):
        batches = {
            name: line([[0.5] * width] * 3, actions=[[0.5]] * 3, eps_id=[1] * 3, dones=[0, 0, 1])
            for name, width in (("a", 2), ("b", 5))
        }
        path = write_lines(tmp_path / "a.json", {"type": "MultiAgentBatch", "count": 3, "policy_batches": batches})
        policies = {name: (None, Box(0, 1, (width,)), Box(-1, 1, (1,)), {}) for name, width in (("a", 2), ("b", 5))}
        config = small("cql", old=True, observation_space=Box(0, 1, (2,)), action_space=Box(-1, 1, (1,)))
        algorithm = build(config.multi_agent(policies=policies, policy_mapping_fn=lambda agent, *_, **__: agent), path)
        assert set(algorithm.train()["info"]["learner"]) == {"a", "b"}
        batch = read(algorithm)
        assert isinstance(batch, MultiAgentBatch)
        assert (batch["a"]["obs"].shape, batch["b"]["obs"].shape) == ((60, 2), (60, 5))

    def test_a_dataset_reader_as_the_input(self, build):
        dataset, _ = rlfeed.get_dataset_and_shards({"input": "dataset", "input_config": {"paths": PENDULUM}})
        algorithm = build(
            small(env="Pendulum-v1", old=True).offline_data(input_=lambda ioctx: rlfeed.DatasetReader(dataset, ioctx))
        )
        algorithm.train()
        assert np.abs(read(algorithm)["actions"]).max() == 1
