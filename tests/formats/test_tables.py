import datetime

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

import rlfeed
from rlfeed.testing import assert_same_episodes, make_episodes
from tests.support import DATA, ROOT, endings, lengths, observed, of, python, write_lines, writers

CLEAN = "episode,obs_0,obs_1,action,reward,done\n1,0.5,1.25,0,1.5,False\n1,2.5,3,1,-2,True\n2,4,5.75,1,0.25,False\n"
SAVED = {
    "semicolons": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "excel": "\ufeff" + CLEAN.replace("\n", "\r\n").replace("False", "FALSE").replace("True", "TRUE"),
    "headers": CLEAN.replace("obs_", " Obs ").replace("reward", "Reward ").replace("episode", "EPISODE"),
    "spaces": CLEAN.replace(",", ", "),
    "empty rows": CLEAN.replace("\n", "\n\n,,,,,\n"),
    "title": "Run 7, seed 1\n\n" + CLEAN,
    "padded title": "Run 7,,,,,\n,,,,,\n" + CLEAN,
    "quoted": "".join(",".join(f'"{cell}"' for cell in row.split(",")) + "\n" for row in CLEAN.splitlines()),
    "savetxt": "# " + CLEAN.replace("False", "0").replace("True", "1"),
    "numpy flags": CLEAN.replace("False", "np.False_").replace("True", "np.True_"),
    "trailing": CLEAN.replace("\n", ",\n"),
    "arrays": 'episode,state,action,reward,done\n1,"[0.5, 1.25]",0,1.5,0\n1,[2.5 3. ],1,-2,1\n2,"(4, 5.75)",1,.25,0',
}


@pytest.mark.parametrize("kind", SAVED)
def test_csv_as_people_save_it(kind, tmp_path):
    (tmp_path / "a.csv").write_bytes(SAVED[kind].encode())
    episodes = rlfeed.load(tmp_path)
    assert observed(episodes) == [[[0.5, 1.25], [2.5, 3]], [[4, 5.75]]]
    assert (episodes.returns.tolist(), endings(episodes)) == ([-0.5, 0.25], ["terminated", "unfinished"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("-2", "oops"), "row 3: column 'reward' holds 'oops'"),
        (CLEAN.replace("2.5", "#DIV/0!"), "row 3: column 'obs_0' holds"),
        (CLEAN.replace("-2", "(2)"), r"row 3: column 'reward' holds '\(2\)'"),
        (CLEAN.replace("5.75", "ERR"), "row 4: column 'obs_1' holds 'ERR'"),
        ('obs,action,reward\n"1,10",0,0.5\n', "'1,10', whose comma"),
        (CLEAN.replace("2.5,", ""), "row 3: has 5 cells but the header has 6"),
        (CLEAN.replace("3,1,", "3,,"), "row 3: has no value in 'action'"),
        ("obs;action\n1,234;0\n", "decimals or thousands"),
        ("obs,action\n[1 2 ... 8 9],0\n", "left out the middle"),
        (CLEAN.partition("\n")[2].replace("False", "0").replace("True", "1"), "no header"),
    ],
)
def test_csv_faults_name_their_cause(text, message, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(rlfeed.DataError, match=message):
        rlfeed.load(tmp_path)


def test_csv_options(tmp_path):
    (tmp_path / "a.csv").write_bytes("x\nobs:action\n1,234:0\n".encode("utf-16"))
    with pytest.raises(rlfeed.DataError, match=r"csv_options\.encoding"):
        rlfeed.load(tmp_path)
    options = {"encoding": "utf-16", "delimiter": ":", "decimal": ",", "skip_rows": 1}
    assert observed(rlfeed.load(tmp_path, csv_options=options)) == [[1.234]]


def test_a_column_map_gives_the_same_steps():
    expected = [
        {name: e[name] for name in ("obs", "actions", "terminateds")} for e in rlfeed.load(DATA / "cartpole.zip")
    ]
    assert_same_episodes(rlfeed.load(ROOT / "configs/parquet_columns.yaml"), expected)


def test_own_names_and_empty_infos(tmp_path):
    write_lines(tmp_path / "a.json", *({"s": [n], "u": 0, "infos": {}} for n in (1, 2)))
    (tmp_path / "c.yaml").write_text("paths: a.json\ncolumns: {obs: s, actions: u}")
    assert rlfeed.load(tmp_path / "c.yaml")[0]["infos"].tolist() == [{}, {}]


def test_the_error_prints_a_map_to_paste():
    table = {"feat10": [1.0], "feat2": [2.0], "chosen_action": [0]}
    with pytest.raises(rlfeed.DataError, match="feat10, feat2, chosen_action") as caught:
        of(pa.table(table))
    assert observed(of(table, **yaml.safe_load(str(caught.value).splitlines()[-1]))) == [[[2, 1]]]


def test_lerobot_names(tmp_path):
    table = {"observation.state": [[1.0], [2.0], [3.0]], "action": [[0.0]] * 3, "episode_index": [0, 0, 1]}
    (tmp_path / "data").mkdir()
    pq.write_table(
        pa.table(table | {"frame_index": [0, 1, 0], "next.done": [False, True, True]}), tmp_path / "data/0.parquet"
    )
    write_lines(tmp_path / "meta/info.json", {"fps": 10})
    assert lengths(rlfeed.load(tmp_path)) == [2, 1]


def test_arrow_types(tmp_path):
    frames = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    moment = datetime.datetime(2020, 1, 1)
    table = {
        "obs": pa.FixedShapeTensorArray.from_numpy_ndarray(frames),
        "actions": pa.array(["left", "right"]).dictionary_encode(),
        "pose": [{"x": 1.0, "v": [1, 2]}, {"x": None, "v": [3, 4]}],
        "when": [moment] * 2,
        "blob": [b"\xff", None],
        "infos": [{"a": 1}, {"b": "x"}],
    }
    pq.write_table(pa.table(table), tmp_path / "a.parquet")
    expected = {
        "obs": frames,
        "actions": np.array(["left", "right"]),
        "pose": {"x": np.array([1, np.nan]), "v": [[1, 2], [3, 4]]},
    }
    expected |= {"when": np.array([moment] * 2, "M8[us]"), "blob": [b"\xff", None], "infos": table["infos"]}
    assert_same_episodes(rlfeed.load(tmp_path), [expected])


def test_the_user_chooses_what_ends_an_episode(tmp_path):
    arrays = {
        "observations": np.arange(6.0),
        "actions": np.zeros(6),
        "terminals": [0, 1, 1, 0, 0, 1],
        "timeouts": [0, 0, 0, 1, 0, 1],
    }
    path = writers.hdf5(tmp_path / "ant.hdf5", arrays)
    assert lengths(rlfeed.load(path)) == [2, 1, 1, 2]
    episodes = rlfeed.load(path, episode_end="timeouts")
    assert (lengths(episodes), endings(episodes)) == ([4, 2], ["truncated", "terminated"])
    assert episodes[0]["terminals"].tolist() == [0, 1, 1, 0]


def test_a_layout_that_reads_two_ways_asks(tmp_path):
    path = writers.npz(tmp_path / "a.npz", observations=np.arange(5.0), actions=np.zeros(5), terminals=[0, 1, 0, 0, 1])
    with pytest.raises(rlfeed.DataError, match="two ways"):
        rlfeed.load(path)
    assert [lengths(rlfeed.load(path, format=name)) for name in ("ogbench", "arrays")] == [[1, 2], [2, 3]]


def test_an_episode_with_one_observation_too_few(tmp_path):
    writers.minari(make_episodes([3, 4]), tmp_path)
    with h5py.File(tmp_path / "data/main_data.hdf5", "a") as file:
        file["episode_1/observations"].resize(4, axis=0)
    with pytest.raises(rlfeed.DataError, match="episode 1: 4 actions need 5 observations, not 4"):
        rlfeed.load(tmp_path)


def test_hdf5_never_reads_other_files(tmp_path):
    writers.hdf5(tmp_path / "private.bin", {"x": [1.0]})
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file["actions"], file["observations"] = [0], h5py.ExternalLink(tmp_path / "private.bin", "x")
    with pytest.raises(rlfeed.DataError, match="another file"):
        rlfeed.load(tmp_path / "a.hdf5")


@pytest.mark.parametrize("suffix", ["parquet", "hdf5", "npz", "zip"])
def test_a_damaged_binary_file(suffix, tmp_path):
    (tmp_path / f"a.{suffix}").write_bytes(b"PK" + bytes(range(256)))
    with pytest.raises(rlfeed.DataError, match=f"a.{suffix}: is not a readable"):
        rlfeed.load(tmp_path)


def test_another_package_adds_a_format(tmp_path):
    (tmp_path / "tally.py").write_text(
        "import numpy as np\nfrom rlfeed.formats import Format, episode_fragments\n"
        "class Tally(Format):\n    suffixes = ('.tally',)\n    def read(self, split, reading):\n"
        "        with split.file.open() as stream:\n            steps = np.arange(len(stream.read()))\n"
        "        return episode_fragments({('obs',): steps, ('actions',): steps}, 0, reading)\n"
    )
    write_lines(tmp_path / "tally-1.dist-info/METADATA", "Name: tally", "Version: 1")
    write_lines(tmp_path / "tally-1.dist-info/entry_points.txt", "[rlfeed.formats]", "tally = tally:Tally")
    (tmp_path / "a.tally").write_text("|||")
    assert python("-c", "import rlfeed; print(rlfeed.load('a.tally').num_steps)", cwd=tmp_path).stdout == "3\n"


def test_partition_folders_are_columns(tmp_path):
    columns = {"obs": [1, 2, 3], "actions": [0] * 3, "episode": [7, 7, 8], "who": ["a b", "a b", "c"], "step": [9] * 3}
    pq.write_to_dataset(pa.table(columns), tmp_path / "seed=1", ["episode", "who", "step"])
    episodes = rlfeed.load(tmp_path / "seed=1")
    assert (observed(episodes), episodes.index["source_id"].to_pylist()) == ([[1, 2], [3]], [7, 8])
    assert (episodes[0]["who"].tolist(), "seed" in episodes.schema) == (["a b"] * 2, False)
    assert rlfeed.load(tmp_path)[1]["seed"].tolist() == [1]


@pytest.mark.parametrize("gap", [{"n": pa.array([None, 2**60 + 1])}, {}])
def test_huge_integers_with_gaps_are_never_rounded_unasked(gap, tmp_path):
    for name, more in (("a", {"n": [2**60 + 1] * 2}), ("b", gap)):
        pq.write_table(pa.table({"obs": [1, 2], "actions": [0, 0]} | more), tmp_path / f"{name}.parquet")
    with pytest.raises(rlfeed.DataError, match=r"b\.parquet.*'n' has gaps"):
        rlfeed.load(tmp_path)
    assert [e["n"][0] for e in rlfeed.load(tmp_path, dtypes={"n": "object"})] == [2**60 + 1, None]


@pytest.mark.parametrize(("value", "dtype"), [(300, "uint8"), (-1, "uint8"), (1e5, "float16"), (np.nan, "int32")])
def test_a_cast_rounds_but_never_overflows(value, dtype):
    assert observed(of({"obs": [1.0, 2.25], "actions": [0, 0]}, dtypes={"obs": dtype}))[0][0] == 1
    with pytest.raises(rlfeed.DataError, match=f"row 2: .*which {dtype} can't"):
        of({"obs": [1, value], "actions": [0, 0]}, dtypes={"obs": dtype})


def test_printed_tensors_and_a_status_named_state(tmp_path):
    path = write_lines(tmp_path / "a.csv", "obs,action", """"tensor([1., 2.], device='cuda:0')",0""")
    assert observed(rlfeed.load(path)) == [[[1, 2]]]
    with pytest.raises(rlfeed.DataError, match="both 'state' and 'state_0'"):
        of({"state": ["RUNNING"], "state_0": [1.0], "action": [0]})


def test_a_masked_value_is_not_served():
    episodes = of([{"obs": np.zeros(3), "actions": np.zeros(3), "rewards": np.ma.masked_equal([1, -999, 3], -999)}])
    np.testing.assert_equal(episodes[0]["rewards"], [1, np.nan, 3])


def test_what_a_loader_gives_in_error_is_named():
    import pandas as pd
    import polars as pl
    import torch

    frame, zeros = pd.DataFrame({"obs": [0, 1], "action": [0, 1]}), np.zeros(2)
    faulty = {
        "two columns named 'obs'": pd.concat([frame, frame[["obs"]]], axis=1),
        "returned a LazyFrame": pl.from_pandas(frame).lazy(),
        "column 'actions'.*detach": [{"obs": zeros, "actions": torch.ones(2, requires_grad=True)}],
        "give steps as a list": [{"obs": zeros, "actions": (0, 1)}],
        "row 2: has no value in 'action/x'": frame.assign(action=[{"k": 1, "x": 1}, {"k": 0}]),
    }
    for message, loaded in faulty.items():
        with pytest.raises(rlfeed.DataError, match=message):
            of(loaded)
