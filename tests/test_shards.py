"""`get_dataset_and_shards` and `DatasetReader`, on a real Ray."""

import json
import pickle

import numpy as np
import pytest

import rlfeed
from rlfeed import DatasetReader, IOContext, get_dataset_and_shards
from rlfeed.batch import slice_rows
from rlfeed.cluster.datasets import view_of
from rlfeed.testing import assert_same_episodes, make_episodes, to_steps
from tests.support import DATA, SHARED, joined, line, needs_shared, of, write_lines, writers

pytestmark = pytest.mark.usefixtures("ray")
PENDULUM = str(DATA / "pendulum.json")


def config(**settings):
    return {"input": "dataset", "input_config": settings}


def column(dataset, name):
    return joined(dataset.iter_batches(), name)


def asking(steps, **more):
    return IOContext(config={"train_batch_size": steps, **more})


def test_no_workers():
    dataset, shards = get_dataset_and_shards(config(format="json", paths=PENDULUM))
    assert len(shards) == 1
    assert shards[0] is dataset
    assert dataset.count() == 2400


def test_shards_are_real_datasets_of_whole_episodes(ray):
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

    given = AlgorithmConfig().offline_data(input_="dataset", input_config={"format": "json", "paths": [PENDULUM]})
    _, shards = get_dataset_and_shards(given, 4)
    assert shards[0] is None
    assert all(isinstance(shard, ray.data.Dataset) for shard in shards[1:])
    assert [sorted(set(column(shard, "eps_id"))) for shard in shards[1:]] == np.arange(12).reshape(4, 3).tolist()
    batch = shards[2].take_batch(200)
    assert (batch["obs"].dtype, batch["obs"].shape) == (np.float32, (200, 3))
    np.testing.assert_array_equal(batch["obs"], rlfeed.load(PENDULUM)[3]["obs"])
    assert shards[1].filter(lambda row: row["t"] < 5).map(lambda row: {"x": row["obs"][0]}).count() == 15


def test_nested_spaces_and_objects_through_ray():
    made = make_episodes([3, 2], obs={"a": (2,), "b": ((2, 2), np.uint8)}, actions=[3, (2,)])
    made = [
        e | {"infos": np.array([{"k": n}] * len(e["rewards"])), "name": np.array(["x"] * len(e["rewards"]))}
        for n, e in enumerate(made)
    ]
    dataset = of(made).to_ray()
    np.testing.assert_array_equal(dataset.take(1)[0]["obs"]["b"], made[0]["obs"]["b"][0])
    assert_same_episodes(rlfeed.load(lambda: dataset), made)


def test_a_dict_of_vectors_is_a_struct_that_ray_can_write_and_read(ray, tmp_path):
    made = make_episodes([3, 2], obs={"a": (2,), "in": {"b": ((3,), np.uint8), "c": 4}})
    of(made).to_ray().write_parquet(tmp_path)
    dataset = ray.data.read_parquet(str(tmp_path))
    for step in (dataset.take(1)[0]["obs"], dataset.take_batch(1)["obs"][0]):
        np.testing.assert_equal(step, slice_rows(made[0]["obs"], 0))
        assert (step["a"].dtype, step["in"]["b"].dtype) == (np.float32, np.uint8)
    assert_same_episodes(rlfeed.load(lambda: of(made).to_ray().filter(lambda row: row["obs"]["a"].size)), made)
    assert_same_episodes(rlfeed.load(lambda: of(made).to_ray().map(lambda row: row)), made)


def test_read_settings_take_effect(ray, monkeypatch):
    from rlfeed.ingest.tasks import Task

    class Telling(Task):
        def __call__(self):
            outcome = super().__call__()
            context = ray.get_runtime_context()
            outcome.report.files[0].notes.add(f"{context.get_assigned_resources()['CPU']} {context.get_task_id()}")
            return outcome

    monkeypatch.setattr("rlfeed.ingest.build.Task", Telling)
    dataset, _ = get_dataset_and_shards(config(paths=PENDULUM, parallelism=2, num_cpus_per_read_task=0.25))
    assert [note.split()[0] for note in view_of(dataset).store.manifest.notes] == ["0.25", "0.25"]
    assert dataset._logical_plan.dag.ray_remote_args["num_cpus"] == 0.25
    assert dataset.materialize().num_blocks() == 2


def test_a_loader_may_return_any_dataset(ray):
    dataset, shards = get_dataset_and_shards(config(loader_fn=lambda: ray.data.range(100)), 3)
    assert dataset.count() == 100
    assert [shard.count() for shard in shards[1:]] == [33, 33, 34]
    assert sorted(value for shard in shards[1:] for value in column(shard, "id")) == list(range(100))


@pytest.mark.parametrize("steps", [True, False])
def test_a_dataset_with_ids_is_sharded_by_episodes(ray, steps):
    rows = [{"eps_id": n, "x": 1.0} | ({"obs": 1.0, "actions": 0} if steps else {}) for n in (0, 0, 0, 1, 2, 2, 2, 2)]
    _, shards = get_dataset_and_shards(config(loader_fn=lambda: ray.data.from_items(rows)), 2)
    assert [sorted(column(shard, "eps_id")) for shard in shards[1:]] == [[0, 0, 0, 1], [2, 2, 2, 2]]


@pytest.mark.parametrize(
    "bad",
    [
        config(format="xml", paths=PENDULUM),
        config(loader_fn=list, format="json"),
        config(loader_fn=list, paths=PENDULUM),
        config(),
        config(format="json"),
        {"input": "sampler", "input_config": {"paths": PENDULUM}},
    ],
)
def test_bad_configs(bad):
    with pytest.raises(ValueError, match=r"format|loader_fn|input"):
        get_dataset_and_shards(bad)


def test_very_many_episodes():
    count = 100_000
    episodes = of({"obs": np.arange(count), "actions": np.zeros(count), "dones": np.ones(count)})
    assert column(episodes.to_ray(), "obs").tolist() == list(range(count))


def test_a_store_is_a_source(tmp_path):
    rlfeed.shard(PENDULUM, tmp_path, 2)
    assert get_dataset_and_shards(config(paths=str(tmp_path), format="json"), 2)[1][2].count() == 1200


@pytest.mark.parametrize("path", [PENDULUM, pytest.param(SHARED / "rllib/pendulum/large.json", marks=needs_shared)])
def test_batch_sizes(path):
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
    from ray.rllib.offline import IOContext as Theirs

    dataset, _ = get_dataset_and_shards(config(format="json", paths=path))
    assert len(DatasetReader(dataset).next()) == len(DatasetReader(dataset, Theirs()).next()) == 600
    assert DatasetReader(dataset, asking(1200)).next().count == 1200
    assert DatasetReader(dataset, asking(1201)).next().count == 1800
    divided = AlgorithmConfig().training(train_batch_size=2400).env_runners(num_env_runners=2)
    assert DatasetReader(dataset, Theirs(config=divided, worker_index=1)).next().count == 1200


def test_records_come_in_a_new_seeded_order_each_epoch(tmp_path):
    made = make_episodes([25, 15, 20])
    dataset, shards = get_dataset_and_shards(config(paths=writers.sample_batches(made, tmp_path / "a.json", 6)), 2)
    lines = sorted(to_steps(made)["rewards"].reshape(10, 6).tolist())

    def drawn(source, seed, count=30):
        reader = DatasetReader(source, asking(1, seed=seed))
        return [reader.next()["rewards"].tolist() for _ in range(count)]

    records = drawn(dataset, 1)
    assert [sorted(records[n : n + 10]) for n in (0, 10, 20)] == [lines] * 3
    assert records[:10] != records[10:20]
    assert records == drawn(dataset, 1) != drawn(dataset, 2)
    assert sorted(map(len, drawn(shards[1], 0, 5))) == [1, 6, 6, 6, 6]


def test_a_none_shard():
    reader = DatasetReader(None)
    assert reader.count is None
    with pytest.raises(rlfeed.ConfigError, match="no shard"):
        reader.next()


def test_the_link_survives_pickling_and_is_lost_on_change():
    shard = get_dataset_and_shards(config(paths=PENDULUM), 2)[1][2]
    assert view_of(pickle.loads(pickle.dumps(shard))).num_steps == 1200
    assert (
        DatasetReader(shard.map(lambda row: row | {"rewards": 7.0}), asking(50)).next()["rewards"].tolist() == [7] * 50
    )
    batch = DatasetReader(shard.filter(lambda row: row["eps_id"] == 7 and row["t"] >= 190), asking(10)).next()
    assert (set(batch["eps_id"]), sorted(batch["t"])) == ({7}, list(range(190, 200)))
    assert view_of(shard.limit(3)) is view_of(shard.select_columns(["obs"])) is None


def test_a_dataset_of_sample_batches(ray, tmp_path):
    assert DatasetReader(ray.data.read_json(PENDULUM)).next()["obs"].shape == (600, 3)
    records = [json.loads(text) for text in (DATA / "pendulum.json").read_text().splitlines()]
    assert DatasetReader(ray.data.from_items(records)).next().count == 600
    path = write_lines(tmp_path / "a.json", {"value": line([[1.0], [2.0]])})
    assert get_dataset_and_shards(config(loader_fn=lambda: ray.data.read_json(path)))[0].count() == 2


def test_readers_that_hold_every_cpu_get_batches(ray):
    @ray.remote(num_cpus=1)
    class Worker:
        def read(self, shard):
            return DatasetReader(shard).next().count, rlfeed.load(DATA / "cartpole.zip", parallelism=2).num_steps

    workers, shards = [Worker.remote() for _ in range(2)], get_dataset_and_shards(config(paths=PENDULUM), 2)[1]
    results = ray.get(
        [worker.read.remote(shard) for worker, shard in zip(workers, shards[1:], strict=True)], timeout=90
    )
    assert [count for count, _ in results] == [600, 600]
    ray.kill(workers[0])
    assert ray.get(Worker.remote().read.remote(shards[1]), timeout=90) == results[0]
