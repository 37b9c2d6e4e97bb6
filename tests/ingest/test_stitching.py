"""What an episode is: the rules in docs/formats.md."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlfeed
from rlfeed.batch import map_leaves
from rlfeed.testing import assert_same_episodes, strategies, to_steps
from tests.support import endings, joined, lengths, line, observed, of, write_lines, writers


def table(obs, **columns):
    return of({"obs": obs, "actions": [0] * len(obs), "rewards": [1.0] * len(obs)} | columns)


def files(folder, *lines, **settings):
    return rlfeed.load([write_lines(folder / f"{n}.json", record) for n, record in enumerate(lines)], **settings)


def pairs(episodes):
    batches = list(episodes.batches(99, shuffle=False))
    return list(zip(joined(batches, "obs").tolist(), joined(batches, "new_obs").tolist(), strict=True))


def cut_points(data, count):
    return sorted(data.draw(st.sets(st.integers(1, count - 1)))) if count > 1 else []


def load_in_files(data, lines):
    cuts = cut_points(data, len(lines))
    with tempfile.TemporaryDirectory() as folder:
        for number, (start, stop) in enumerate(zip([0, *cuts], [*cuts, None], strict=True)):
            Path(folder, f"part-{number}.json").write_text("".join(lines[start:stop]))
        return rlfeed.load(folder, parallelism=data.draw(st.integers(1, 5)))


@given(strategies.episodes(), st.sampled_from([(), ("t",), ("eps_id", "t"), ("new_obs",)]), st.booleans(), st.data())
def test_any_episodes_cut_anywhere_come_back(made, dropped, packed, data):
    steps = {name: values for name, values in to_steps(made).items() if name not in dropped}
    episodes = load_in_files(data, list(writers.batch_lines(steps, cut_points(data, len(steps["rewards"])), packed)))
    assert_same_episodes(episodes, [{name: v for name, v in e.items() if name not in dropped} for e in made])
    if not isinstance(steps["obs"], dict):  # JSON loses the uint8
        assert episodes.view.fingerprint == of(steps).view.fingerprint


@given(strategies.episodes(), st.booleans(), st.booleans(), st.data())
def test_shuffled_rows_come_back(made, timestamps, successors, data):
    made = [{name: v for name, v in e.items() if successors or name != "new_obs"} for e in made]
    steps = to_steps(made)
    steps["t"] = steps["t"] * 0.25 + 0.1 if timestamps else steps["t"]
    order = np.array(data.draw(st.permutations(range(len(steps["t"])))))
    rows = writers.rows(map_leaves(lambda leaf: leaf[order], steps))
    episodes = load_in_files(data, [json.dumps(row | {"eps_id": f"e{row['eps_id']}"}) + "\n" for row in rows])
    appearance = dict.fromkeys(steps["eps_id"][order].tolist())
    assert_same_episodes(episodes, [made[number] for number in appearance])


@given(strategies.episodes(), st.data())
def test_interleaved_environments_come_back(made, data):
    steps = to_steps(made)
    order = np.argsort(steps["t"], kind="stable")
    steps = map_leaves(lambda leaf: leaf[order], {name: values for name, values in steps.items() if name != "t"})
    assert_same_episodes(load_in_files(data, list(writers.batch_lines(steps, cut_points(data, len(order))))), made)


@given(strategies.episodes(), st.data())
def test_one_id_used_again_and_again(made, data):
    steps = to_steps(made)
    steps["eps_id"][:] = 7
    assert_same_episodes(load_in_files(data, list(writers.batch_lines(steps, cut_points(data, len(steps["t"]))))), made)


def test_no_successor_is_invented():
    episodes = table([0, 1, 100, 101], eps_id=[0, 0, 1, 1])
    assert pairs(episodes) == [(0, 1), (100, 101)]
    assert episodes.batches(4).num_left_out == 2
    assert sorted(next(episodes.batches(4, columns=["obs"]))["obs"]) == [0, 1, 100, 101]
    assert pairs(table([0, 1], dones=[0, 1])) == [(0, 1), (1, 1)]


def test_missing_rewards_are_not_made_up():
    episodes = of({"obs": [1, 2], "actions": [0, 0]})
    assert list(next(episodes.batches(2))) == ["obs", "actions", "terminateds", "truncateds"]
    assert episodes.index["return"].to_pylist() == [None]


def test_flags():
    assert endings(table(range(5), dones=[0, 0, 1, 0, 0])) == ["terminated", "unfinished"]
    assert lengths(table(range(4), terminals=[1, 1, 0, 1])) == [1, 1, 2]
    assert table(range(6), rewards=[1] * 3 + [10] * 3, timeouts=[0, 0, 1] * 2).returns.tolist() == [3, 30]
    both = table([1], terminateds=[1], truncateds=[1])
    assert (endings(both), both[0]["truncateds"].tolist()) == (["terminated"], [True])


def test_a_line_is_not_an_episode(tmp_path):
    assert observed(files(tmp_path, line([1, 2, 3, 4], eps_id=[1, 1, 2, 2]))) == [[1, 2], [3, 4]]
    assert lengths(table(range(4), eps_id=[1] * 4, agent_index=[0, 1, 0, 1])) == [2, 2]


@pytest.mark.parametrize("evidence", [{"t": [0, 1, 0]}, {"dones": [0, 1, 0]}, {"new_obs": [7, 8, 9]}])
def test_files_that_each_count_from_zero(evidence, tmp_path):
    episodes = files(tmp_path, *(line([n, n + 1, n + 2], eps_id=[0, 0, 1], **evidence) for n in (10, 20)))
    assert all(max(obs) - min(obs) < 2 for obs in observed(episodes))


def test_an_id_that_nothing_decides(tmp_path):
    lines = line([1], eps_id=[5]), line([2], eps_id=[5])
    with pytest.raises(rlfeed.DataError, match=r"1\.json, line 1: episode id 5 is also in .*0\.json.*id_scope"):
        files(tmp_path, *lines)
    assert [lengths(files(tmp_path, *lines, id_scope=scope)) for scope in ("all", "file")] == [[2], [1, 1]]
    assert lengths(files(tmp_path, line([1], eps_id=[5], dones=[0]), line([2], eps_id=[5], dones=[1]))) == [2]
    with pytest.raises(rlfeed.DataError, match="id_scope"):
        files(tmp_path, line([1], eps_id=[0], dones=[0]), line([2], eps_id=[0], dones=[1]))


def test_without_ids_a_files_end_cuts(tmp_path):
    assert lengths(files(tmp_path, line([1, 2]), line([3]))) == [2, 1]
    assert lengths(files(tmp_path, line([1, 2], new_obs=[2, 3]), line([3], new_obs=[4]))) == [3]


def test_gaps_and_mismatches():
    ids = {"eps_id": [0] * 4}
    assert lengths(table([1, 2, 3, 4], t=[0, 1, 5, 6], **ids)) == [2, 2]
    assert lengths(table([1, 2, 3, 4], t=[0, 1, 5, 6], new_obs=[2, 3, 4, 5], **ids)) == [4]
    assert lengths(table([1, 2, 3, 4], new_obs=[2, 9, 4, 5], **ids)) == [2, 2]
    counted = table([1, 2, 3, 4], t=[3, 4, 5, 6], new_obs=[2, 9, 4, 5], **ids)
    assert (lengths(counted), pairs(counted)) == ([4], [(1, 2), (2, 9), (3, 4), (4, 5)])
    assert (counted[0]["t"].tolist(), counted[0]["source_t"].tolist()) == ([0, 1, 2, 3], [3, 4, 5, 6])
    for times in (
        [0, 40, 20, 70],
        [1.7e9, 1.7e9 + 2, 1.7e9 + 1, 1.7e9 + 9],
        ["2024-01-01", "2024-03-01", "2024-02-01", "2025-01-01"],
    ):
        assert observed(table([1, 3, 2, 4], t=times, **ids)) == [[1, 2, 3, 4]]


def test_a_successor_that_is_the_next_episodes_start():
    shifted = {"new_obs": [1, 10, 11, 20, 21, 22], "eps_id": [0, 0, 1, 1, 2, 2]}
    episodes = table([0, 1, 10, 11, 20, 21], **shifted)
    assert pairs(episodes) == [(0, 1), (10, 11), (20, 21), (21, 22)]
    assert episodes[0]["has_new_obs"].tolist() == [True, False]
    assert (1, 10) in pairs(table([0, 1, 10, 11, 20, 21], dones=[0, 1] * 3, **shifted))
    assert (1, 0) in pairs(table([0, 1, 0, 1], new_obs=[1, 0, 1, 0], eps_id=[0, 0, 1, 1]))


def test_a_successor_is_stored_only_where_it_is_not_the_next_obs():
    frames = np.random.default_rng(0).integers(256, size=(201, 32, 32), dtype=np.uint8)
    episodes = of({"obs": frames[:-1], "new_obs": frames[1:], "actions": np.zeros(200)})
    assert episodes.view.extent()["bytes"] < 1.1 * frames.nbytes


def worker_log(worker, start, successors, flags=True):
    obs = np.arange(6) + 100 * worker
    columns = {"eps_id": [0] * 3 + [1] * 3, "t": (start + 0.1 * np.arange(6)).tolist()}
    columns |= {"dones": [0, 0, 1, 0, 0, 0]} if flags else {}
    return line(obs.tolist(), **columns, **({"new_obs": (obs + 1).tolist()} if successors else {}))


@pytest.mark.parametrize("successors", [False, True])
@pytest.mark.parametrize("later", [0.03, 86400])
def test_a_wall_clock_doesnt_join_files_that_each_count_from_zero(successors, later, tmp_path):
    episodes = files(tmp_path, worker_log(0, 1.7e9, successors), worker_log(1, 1.7e9 + later, successors))
    assert observed(episodes) == [[0, 1, 2], [3, 4, 5], [100, 101, 102], [103, 104, 105]]
    with pytest.raises(rlfeed.DataError, match="id_scope"):
        files(tmp_path, worker_log(0, 1.7e9, False, False), worker_log(1, 1.7e9 + later, False, False))


@pytest.mark.parametrize("t", [np.arange(12) // 3 + 1.7e9, np.arange(12) // 2 * 20, np.arange(12) * 100 + 2**60])
@pytest.mark.parametrize("successors", [False, True])
def test_equal_timestamps_keep_their_order(t, successors):
    episodes = table(range(12), eps_id=[5] * 7 + [6] * 5, t=t, **({"new_obs": range(1, 13)} if successors else {}))
    assert observed(episodes) == [list(range(7)), list(range(7, 12))]


def test_a_reset_stored_as_the_successor_among_several_environments():
    obs = np.random.default_rng(0).random((19, 3))
    ids = np.arange(3) + 3 * (np.arange(18) // 3)[:, None]
    ends = np.repeat(np.arange(18) % 3 == 2, 3)
    episodes = table(obs[:-1].ravel(), new_obs=obs[1:].ravel(), eps_id=ids.ravel(), truncateds=ends)
    assert episodes.batches(9).num_left_out == 15


def test_successors_that_match_a_start_by_chance_are_kept():
    states = (np.random.default_rng(0).random((100, 4)) < 0.2).astype(int)
    episodes = of([{"obs": own, "actions": [0] * 3, "rewards": [0] * 3, "truncated": True} for own in states])
    assert episodes.batches(9).num_left_out == 0


@pytest.mark.parametrize(
    "columns",
    [
        {"done": [0, 1, 0, 1], "info": [{}, {"TimeLimit.truncated": True}, {}, {}]},
        {"done": [0, 1, 0, 1], "info.TimeLimit.truncated": [None, True, None, None]},
        {"terminated": [0, 0, 0, 1], "done": [0, 1, 0, 1]},
        {"is_terminal": [0, 0, 0, 1], "is_last": [0, 1, 0, 1]},
    ],
)
def test_other_marks_of_a_time_limit(columns):
    assert endings(table(range(4), **columns)) == ["truncated", "terminated"]
