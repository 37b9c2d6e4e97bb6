"""The many ways in which people say where an episode ends."""

import h5py
import numpy as np
import pandas as pd
import polars as pl
import pytest

import rlfeed
from rlfeed.testing import make_episodes, to_steps
from tests.support import endings, lengths, observed, write_lines

OBS = np.arange(10, dtype=np.float32).reshape(5, 2)
STEPS = {"obs": OBS, "actions": np.arange(5), "rewards": np.ones(5)}
LAST = np.array([0, 0, 1, 0, 1], bool)
FRAME = pd.DataFrame({"episode": [7, 7, 7, 8, 8], "obs": list(OBS), "action": range(5), "reward": 1.0})


@pytest.mark.parametrize(
    ("marks", "ending"),
    [
        ({"is_first": np.roll(LAST, 1)}, "unfinished"),
        ({"is_first": np.roll(LAST, 1), "step": range(5)}, "unfinished"),
        ({"traj_lengths": [3, 2]}, "unfinished"),
        ({"traj_lengths": [3, 2], "timeouts": LAST & False}, "unfinished"),
        ({"episode_starts": [0, 3]}, "unfinished"),
        ({"episode_ends": LAST}, "truncated"),
        ({"episode_ends": [3, 5], "terminals": LAST}, "terminated"),
        ({"episode_lengths": [3], "dones": LAST}, "terminated"),
        ({"not_done": 1.0 - LAST}, "terminated"),
        ({"dones_float": 1.0 * LAST, "masks": 1.0 - LAST}, "terminated"),
        ({"dones_float": 1.0 * LAST, "masks": np.ones(5)}, "truncated"),
    ],
)
def test_marks_among_arrays(marks, ending, tmp_path):
    np.savez(tmp_path / "a.npz", **STEPS, **marks)
    for episodes in (rlfeed.load(tmp_path), rlfeed.load(lambda: STEPS | marks)):
        assert (lengths(episodes), endings(episodes)) == ([3, 2], [ending] * 2)


@pytest.mark.parametrize("parallelism", [1, 3])
def test_first_steps_marked_in_a_table(parallelism, tmp_path):
    rows = [{"obs": n, "action": 0, "episode_start": n % 3 == 0} for n in range(3000)]
    write_lines(tmp_path / "a.json", *rows)
    assert lengths(rlfeed.load(tmp_path, parallelism=parallelism)) == [3] * 1000


@pytest.mark.parametrize("marks", [{"step_type": [0, 1, 2, 0, 2]}, {"traj_lengths": [3, 3]}])
def test_marks_that_cannot_be_followed_are_not_ignored(marks, tmp_path):
    np.savez(tmp_path / "a.npz", **STEPS, **marks)
    with pytest.raises(rlfeed.DataError, match=rf"a\.npz.*'{next(iter(marks))}'.*`exclude`"):
        rlfeed.load(tmp_path)
    assert lengths(rlfeed.load(tmp_path, exclude=list(marks))) == [5]


@pytest.mark.parametrize("settings", [{}, {"columns": {"obs": "obs", "actions": "actions"}}])
def test_a_group_an_episode(settings, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number, steps in ((10, 2), (9, 3)):
            group = file.create_group(f"traj_{number}")
            group["obs"], group["actions"], group["truncated"] = OBS[: steps + 1], range(steps), LAST[-steps:] & False
            group["terminated"] = np.arange(steps) == steps - 1
    episodes = rlfeed.load(tmp_path, **settings)
    assert (lengths(episodes), endings(episodes)) == ([3, 2], ["terminated"] * 2)
    assert episodes.index["source_id"].to_pylist() == ["traj_9", "traj_10"]
    np.testing.assert_equal(episodes[0]["new_obs"], OBS[1:4])


@pytest.mark.parametrize("index", ["episode", ["episode", "action"]])
def test_the_index_of_a_frame(index):
    assert lengths(rlfeed.load(lambda: FRAME.set_index(index))) == [3, 2]


def grouped(folder, suffix):
    made = make_episodes([3, 5, 1], obs={"a": (2,), "b": 4})
    steps = to_steps(made)
    columns = {name: values for name, values in steps.items() if name not in ("obs", "new_obs")}
    columns |= {name: pl.DataFrame(steps[name]).to_struct() for name in ("obs", "new_obs")}
    frame = pl.DataFrame(columns).with_columns(word=pl.col("t").cast(str)).group_by("eps_id", maintain_order=True).all()
    getattr(frame, f"write_{suffix}")(folder / f"a.{suffix}")
    return made


@pytest.mark.parametrize("suffix", ["parquet", "ndjson", "json"])
def test_a_row_an_episode(suffix, tmp_path):
    made = grouped(tmp_path, suffix)
    episodes = rlfeed.load(tmp_path, record_is="episode", dtypes={"obs": "float32", "new_obs": "float32"})
    assert lengths(episodes) == [3, 5, 1] and episodes[0]["word"].tolist() == ["0", "1", "2"]
    for ours, theirs in zip(episodes, made, strict=True):
        np.testing.assert_equal(ours["obs"], theirs["obs"])
        np.testing.assert_equal(ours["terminateds"], theirs["terminateds"])


@pytest.mark.parametrize(("rows", "flag"), [(3, True), (4, True), (4, [False, False, True])])
def test_a_line_an_episode_is_asked_about(rows, flag, tmp_path):
    line = {"observations": OBS[:rows].tolist(), "actions": [0, 1, 0], "rewards": [1, 1, 1], "done": flag}
    write_lines(tmp_path / "a.json", line, line)
    with pytest.raises(rlfeed.DataError, match=r"line 1: can be read two ways.*record_is: episode.*3 steps"):
        rlfeed.load(tmp_path, on_error="skip")
    episodes = rlfeed.load(tmp_path, record_is="episode")
    assert (observed(episodes), endings(episodes)) == ([OBS[:3].tolist()] * 2, ["terminated"] * 2)


def test_arrays_with_an_axis_of_episodes(tmp_path):
    arrays = {"obs": np.arange(12.0).reshape(2, 3, 2), "actions": np.zeros((2, 3)), "rewards": np.ones((2, 3))}
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(rlfeed.DataError, match="record_is"):
        rlfeed.load(tmp_path)
    assert [lengths(rlfeed.load(tmp_path, record_is=kind)) for kind in ("episode", "step")] == [[3, 3], [2]]
    np.savez(tmp_path / "a.npz", **arrays, dones=[[0, 0, 1], [0, 1, 0]])
    with pytest.raises(rlfeed.DataError, match=r"row 2: sets 'dones' before its last step"):
        rlfeed.load(tmp_path, record_is="episode")


def test_batches_declared_to_be_episodes(tmp_path):
    write_lines(tmp_path / "a.json", *[{"type": "SampleBatch", "obs": [0, 1], "actions": [0, 0]}] * 2)
    assert [lengths(rlfeed.load(tmp_path, record_is=kind)) for kind in (None, "episode")] == [[4], [2, 2]]


@pytest.mark.parametrize("orient", ["columns", "split", "table"])
def test_a_frame_in_one_json_record_names_its_cure(orient, tmp_path):
    FRAME.to_json(tmp_path / "a.json", orient=orient)
    with pytest.raises(rlfeed.DataError, match="orient='records'"):
        rlfeed.load(tmp_path)


def test_ids_that_floats_would_merge(tmp_path):
    FRAME.assign(episode=["1.1"] * 3 + ["1.10"] * 2, month=["09"] * 3 + ["10"] * 2).to_parquet(
        tmp_path / "parts", partition_cols=["episode", "month"]
    )
    episodes = rlfeed.load(tmp_path / "parts")
    assert [episode["month"].tolist() for episode in episodes] == [[9] * 3, [10] * 2]
    frame = pl.from_pandas(FRAME).with_columns((pl.col("episode") + 2**60).cast(pl.Decimal(38, 0)))
    assert rlfeed.load(lambda: frame).index["source_id"].to_pylist() == [2**60 + 7, 2**60 + 8]


@pytest.mark.parametrize("name", ["agent", "env_id", "player"])
def test_episodes_that_take_turns_under_one_id(name):
    table = {"episode": [0] * 8, "step": np.arange(8) // 2, name: [0, 1] * 4, "obs": range(8), "action": [0] * 8}
    assert observed(rlfeed.load(lambda: table)) == [[0, 2, 4, 6], [1, 3, 5, 7]]


def test_a_line_with_one_counter_is_no_batch(tmp_path):
    write_lines(
        tmp_path / "a.json", *({"step": n, "obs": [n, 9], "actions": [0, 1], "rewards": [1, 1]} for n in (0, 1))
    )
    with pytest.raises(rlfeed.DataError, match="two ways"):
        rlfeed.load(tmp_path)
    rlfeed.load(tmp_path, record_is="step", format="json").export(tmp_path / "b.json", "json")
    assert observed(rlfeed.load(tmp_path / "b.json")) == [[[0, 9], [1, 9]]]


def test_a_frame_with_a_row_an_episode(tmp_path):
    FRAME.groupby("episode").agg(list).to_parquet(tmp_path / "a.parquet")
    frame = pd.read_parquet(tmp_path / "a.parquet")
    with pytest.raises(rlfeed.DataError, match="record_is"):
        rlfeed.load(lambda: frame)
    assert observed(rlfeed.load(lambda: frame, record_is="episode")) == [OBS[:3].tolist(), OBS[3:].tolist()]


def test_rlds_last_rows_hold_the_final_observation():
    marks = {"is_first": np.roll(LAST, 1), "is_last": LAST, "is_terminal": np.arange(5) == 2}
    episodes = rlfeed.load(lambda: {"observation": OBS, "action": 1 - LAST, "reward": 1.0 - LAST} | marks)
    assert (lengths(episodes), endings(episodes)) == ([2, 1], ["terminated", "truncated"])
    np.testing.assert_equal(episodes[1]["new_obs"], OBS[4:])


def test_arrays_in_groups(tmp_path):
    def write(arrays):
        with h5py.File(tmp_path / "a.h5", "w") as file:
            file.update(arrays)
        return tmp_path

    steps = {"obs": OBS, "action": range(5)}
    grouped = {f"data/{name}": values for name, values in steps.items()} | {"meta/episode_ends": [3, 5]}
    assert lengths(rlfeed.load(write(grouped))) == [3, 2]
    assert lengths(rlfeed.load(write({f"data/demo_0/{k}": v for k, v in steps.items()} | {"data/total": 5}))) == [5]
    flagged = rlfeed.load(write({f"episodes/0/{k}": v for k, v in (steps | {"dones": LAST}).items()}))
    assert flagged[0]["dones_in_source"].tolist() == LAST.tolist()
    with pytest.raises(rlfeed.DataError, match="groups such as 'train'"):
        rlfeed.load(write({f"train/{name}": values for name, values in steps.items()}))


@pytest.mark.parametrize("parallelism", [1, 2])
def test_a_glob_stacks_the_same_columns_in_every_file(parallelism, tmp_path):
    for number, other in enumerate("ya"):
        (tmp_path / f"{number}.csv").write_text(f"s_x,s_{other},action\n1,2,0\n")
    with pytest.raises(rlfeed.DataError, match=r"1\.csv: has s_a, s_x for obs"):
        rlfeed.load(tmp_path, columns={"obs": "s_*"}, parallelism=parallelism)
