"""The same episodes, written in every format, load to the same values: plain, in parts, zipped and on S3."""

import functools
import json
import shutil

import numpy as np
import pytest
from gymnasium import spaces

import rlfeed
from rlfeed.batch import map_leaves
from rlfeed.testing import assert_same_episodes, check_loader, make_episodes
from tests.support import DATA, writers

WRITTEN = DATA / "written"
EPISODES = [
    {name: np.array(values, bool if name.endswith("teds") else np.float32) for name, values in episode.items()}
    for episode in json.loads((WRITTEN / "episodes.json").read_text())
]
FLAGS = ("terminateds", "truncateds")


def recorded(name):
    """What the library's own writer made of the episodes: see tests/data/record_formats.py."""
    return lambda _, folder: shutil.copytree(WRITTEN / name, folder, dirs_exist_ok=True)


# Each format, with the columns that it has no room for.
FORMATS = {
    "rllib_json": (writers.rllib_json, ()),
    "rllib_episodes": (writers.rllib_episodes, ()),
    "json_rows": (writers.json_rows, ()),
    "json_array": (writers.json_array, ()),
    "parquet_rows": (writers.parquet_rows, ()),
    "csv_rows": (writers.csv_rows, ()),
    "minari_hdf5": (writers.minari, ()),
    "minari_arrow": (functools.partial(writers.minari, data_format="arrow"), ()),
    "minari_parquet": (functools.partial(writers.minari, data_format="parquet"), ()),
    "d4rl": (recorded("d4rl"), ("new_obs", *FLAGS)),
    "d4rl_with_timeouts": (writers.d4rl, ()),
    "d3rlpy_v1": (recorded("d3rlpy_v1"), ("new_obs",)),
    "d3rlpy_v2": (recorded("d3rlpy_v2"), ("new_obs",)),
    "robomimic": (recorded("robomimic"), ("truncateds",)),
    "isaac_lab": (recorded("isaac_lab"), ("rewards", "new_obs", "truncateds")),
    "imitation": (recorded("imitation"), ()),
    "stable_baselines": (recorded("stable_baselines"), ("new_obs", *FLAGS)),
    "ogbench": (writers.ogbench, ("rewards", *FLAGS)),
    "exorl": (writers.exorl, ()),
    "dreamer": (recorded("dreamer"), ()),
    "plain_arrays": (writers.plain_arrays, ()),
}


@pytest.fixture(params=FORMATS)
def written(request, tmp_path):
    write, lacking = FORMATS[request.param]
    (tmp_path / "in").mkdir()
    write(EPISODES, tmp_path / "in")
    expected = [{name: values for name, values in e.items() if name not in lacking} for e in EPISODES]
    if request.param == "robomimic":  # its observations are always a dict
        expected = [e | {name: {"state": e[name]} for name in ("obs", "new_obs")} for e in expected]
    return tmp_path / "in", expected


def test_local(written, tmp_path, monkeypatch):
    folder, expected = written
    assert_same_episodes(check_loader(folder), expected)
    assert_same_episodes(rlfeed.load(shutil.make_archive(tmp_path / "zipped", "zip", folder)), expected)
    monkeypatch.setattr("rlfeed.formats.episodes.FRAGMENT_BYTES", 100)
    assert_same_episodes(rlfeed.load(folder, cache_dir=tmp_path / "small"), expected)


def test_on_s3(written, bucket):
    folder, expected = written
    bucket.fs.put(str(folder), f"{bucket.url}/in", recursive=True)
    assert_same_episodes(rlfeed.load(f"{bucket.url}/in", storage_options=bucket.options), expected)


def test_demonstrations_keep_their_masks_and_success():
    masks = [episode["demo_mask"]["valid"].all() for episode in rlfeed.load(WRITTEN / "robomimic")]
    assert np.flatnonzero(masks).tolist() == [1]
    assert [episode["success"].all() for episode in rlfeed.load(WRITTEN / "isaac_lab")][:3] == [True, False, True]


OBS = spaces.Dict({"pos": spaces.Box(-1, 1, (3,)), "in": spaces.Dict({"grid": spaces.Box(0, 9, (2, 2), np.uint8)})})
ACTIONS = spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (2,))])


@pytest.mark.parametrize("name", ["rllib_json", "json_rows", "minari_hdf5", "minari_arrow", "minari_parquet"])
def test_dict_and_tuple_spaces(name, tmp_path):
    made = make_episodes([3, 2, 1, 5], obs=OBS, actions=ACTIONS)
    FORMATS[name][0](made, tmp_path, **({"obs": OBS, "actions": ACTIONS} if "minari" in name else {}))
    assert_same_episodes(rlfeed.load(tmp_path), made)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
@pytest.mark.parametrize("flat", [True, False])
def test_minari_images_are_as_minari_decodes_them(data_format, flat, tmp_path):
    import minari

    space = spaces.Box(0, 255, (32, 32, 3), np.uint8)
    made = make_episodes([3, 2], obs=space)
    for episode in made:
        episode["infos"] = {"cost": np.ones((len(episode["rewards"]) + 1, 2, 2))}
        if flat:  # all frames then compress to one size
            episode |= {name: map_leaves(np.zeros_like, episode[name]) for name in ("obs", "new_obs")}
    writers.minari(made, tmp_path, data_format, obs=space, jpeg=True)
    for ours, theirs in zip(rlfeed.load(tmp_path), minari.MinariDataset(tmp_path / "data"), strict=True):
        np.testing.assert_array_equal(writers.states(ours), theirs.observations)
        assert ours["infos"]["cost"].shape == (len(ours), 2, 2)
