import multiprocessing
import os
import pickle

import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlfeed
from rlfeed.batch import map_leaves
from rlfeed.testing import assert_same_episodes, make_episodes, strategies, to_steps
from tests.support import DATA, joined, lengths, line, of, python, write_lines, writers


def test_index_schema_and_episode():
    episodes = rlfeed.load(DATA / "pendulum.json")
    assert (len(episodes), episodes.num_steps) == (12, 2400)
    assert episodes.schema["obs"] == (np.float32, (3,))
    row, episode = episodes.index.to_pylist()[4], episodes[4]
    assert (row["length"], row["ending"], row["source_id"], row["record"]) == (200, "truncated", 7004, 2)
    assert row["file"] == str(DATA / "pendulum.json")
    assert row["return"] == pytest.approx(episode["rewards"].sum())
    assert len(episode) == episode.count == 200
    assert set(episode["eps_id"]) == {4}
    assert episode["t"].tolist() == list(range(200))
    with pytest.raises(IndexError):
        episodes[12]


def test_select_and_split():
    episodes = of(make_episodes(range(1, 11)))
    assert lengths(episodes.select([7, 0, -1])) == [8, 1, 10]
    assert lengths(episodes.select(pc.greater(episodes.index["length"], 8))) == [9, 10]
    assert episodes[5:][0]["eps_id"][0] == 5
    train, valid = episodes.split(0.7, seed=1)
    assert (len(train), sorted(lengths(train) + lengths(valid))) == (7, list(range(1, 11)))
    assert lengths(episodes.split(0.7, seed=1)[0]) == lengths(train) != lengths(episodes.split(0.7, seed=2)[0])
    for bad in ([True], [10], [0.5]):
        with pytest.raises(rlfeed.ConfigError):
            episodes.select(bad)


@given(strategies.episodes(), st.integers(1, 9))
def test_shards_are_disjoint_and_complete(made, count):
    episodes = of(made)
    if episodes.num_steps < count:
        with pytest.raises(rlfeed.ConfigError, match="Ask for fewer"):
            episodes.shard(0, count)
        return
    shards = [episodes.shard(rank, count) for rank in range(count)]
    pieces = [dict(piece.items()) for shard in shards for piece in shard]
    assert all(shard.num_steps for shard in shards)
    assert len(pieces) == max(len(made), count)
    assert_same_episodes([map_leaves(lambda *leaves: np.concatenate(leaves), *pieces)], [to_steps(made)])
    assert sum(shard.returns.sum() for shard in shards) == pytest.approx(episodes.returns.sum())


def test_shards_are_balanced_by_steps():
    episodes = of(make_episodes([3, 1, 4]))
    assert [lengths(episodes.shard(rank, 2)) for rank in (0, 1)] == [[3, 1], [4]]
    episodes = of(make_episodes([100] + [1] * 30))
    assert [episodes.shard(rank, 3).num_steps for rank in range(3)] == [100, 15, 15]


def test_a_cut_piece_keeps_its_true_successor(tmp_path):
    piece = of({"obs": np.arange(6.0), "actions": np.zeros(6), "rewards": np.ones(6)}).shard(0, 2)
    for episodes in (piece, piece.save(tmp_path)):
        assert joined(episodes.batches(9, shuffle=False), "new_obs").tolist() == [1, 2, 3]


@given(strategies.episodes(), st.booleans(), st.randoms())
def test_a_saved_view_is_the_view(tmp_path_factory, made, compress, random):
    order = random.sample(range(len(made)), random.randint(1, len(made)))
    view = of(made).select(order)
    saved = view.save(tmp_path_factory.mktemp("store"), shards=min(2, len(order)), compress=compress)
    assert_same_episodes(pickle.loads(pickle.dumps(saved)), [made[n] for n in order])
    assert saved.index.drop_columns("eps_id") == view.index.drop_columns("eps_id")


def test_saving_never_replaces_a_store_unasked(tmp_path):
    of(make_episodes([2])).save(tmp_path)
    with pytest.raises(rlfeed.ConfigError, match="overwrite"):
        of(make_episodes([3])).save(tmp_path)
    assert of(make_episodes([3])).save(tmp_path, overwrite=True).version == 2
    assert lengths(rlfeed.load(tmp_path, version=1)) == [2]


@pytest.mark.parametrize("kind", ["episodes", "t+1", "arrays", "arrow", "pandas", "polars", "tables"])
def test_loader_functions(kind):
    made = make_episodes([3, 1, 4])
    steps = to_steps(made)
    table = pa.Table.from_pylist(writers.rows(steps))
    loaded = {
        "episodes": iter(made),
        "t+1": [
            {"observations": writers.states(e), "action": e["actions"], "reward": list(e["rewards"])}
            | {"terminated": bool(e["terminateds"][-1]), "truncated": e["truncateds"][-1]}
            for e in made
        ],
        "arrays": steps,
        "arrow": table,
        "pandas": pd.DataFrame({name: list(values) for name, values in steps.items()}),
        "polars": polars.from_arrow(table),
        "tables": iter(table.to_batches(2)),
    }[kind]
    assert_same_episodes(of(loaded), made)


def test_a_loader_is_called_each_time():
    sizes = iter([2, 3])
    assert [rlfeed.load(lambda: make_episodes([next(sizes)])).num_steps for _ in range(2)] == [2, 3]


@pytest.mark.parametrize(
    ("loaded", "message"),
    [
        (None, "NoneType"),
        ([], "no steps"),
        ([{"obs": [1, 2], "actions": [0, 0]}, {"obs": [1, 2], "actions": [0, 0, 0]}], "episode 1: .*3 rows.*has 2"),
    ],
)
def test_bad_loader_results(loaded, message):
    with pytest.raises(rlfeed.DataError, match=message):
        of(loaded)


def test_nested_actions_and_uneven_infos():
    made = make_episodes([4], actions={"arm": (2,), "leg": (2,)})
    made[0]["infos"] = {"a": np.arange(4), "b": np.arange(5)}
    episode = of(made)[0]
    assert_same_episodes([episode], [made[0] | {"infos": {"a": np.arange(4), "b": np.arange(1, 5)}}])


def test_the_cache_follows_the_files(tmp_path):
    path = write_lines(tmp_path / "a.json", line([1, 2]))
    first = rlfeed.load(tmp_path)
    assert rlfeed.load(tmp_path).view.store.name == first.view.store.name
    before = os.stat(path)
    write_lines(path, line([3, 4]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert rlfeed.load(tmp_path)[0]["obs"].tolist() == [3, 4]
    write_lines(tmp_path / "b.json", line([5]))
    assert rlfeed.load(tmp_path).num_steps == 3
    os.remove(path)
    assert rlfeed.load(tmp_path).num_steps == 1
    assert rlfeed.load(tmp_path, dtypes={"obs": "float16"})[0]["obs"].dtype == np.float16
    assert first[0]["obs"].tolist() == [1, 2]


def test_a_damaged_cache_entry_is_built_again(cache):
    rlfeed.load(DATA / "pendulum.json")
    next(cache.rglob("segments/*.arrow")).write_bytes(b"")
    assert rlfeed.load(DATA / "pendulum.json")[11].count == 200


def test_loading_in_parallel_needs_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(
        f"import rlfeed\nprint(rlfeed.load({str(DATA / 'pendulum.json')!r}, parallelism=3))"
    )
    assert python(tmp_path / "script.py").stdout == "Episodes(12 episodes, 2,400 steps)\n"


def count_steps(_):
    return rlfeed.load(DATA / "pendulum.json", parallelism=3).num_steps


def test_loading_inside_worker_processes():
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map(count_steps, range(2)) == [2400, 2400]


def test_a_notebook_summary_keeps_names_as_text():
    page = of({"obs": [1.0], "actions": [0], "<script>": [1]})._repr_html_()
    assert "1 steps" in page
    assert "&lt;script&gt;" in page
