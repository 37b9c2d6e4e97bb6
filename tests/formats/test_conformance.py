"""The same episodes, written in every format, load to the same values: plain, in parts, zipped and on S3."""

import functools
import shutil

import numpy as np
import pytest
from gymnasium import spaces

import rlfeed
from rlfeed.batch import map_leaves
from rlfeed.testing import assert_same_episodes, check_loader, make_episodes
from tests.support import writers

EPISODES = make_episodes([5, 2, 9, 3, 4, 2, 6, 3, 2, 5, 7], obs=(3,))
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
    "d4rl": (writers.d4rl, ()),
    "d3rlpy_v1": (writers.d3rlpy_v1, ("new_obs",)),
    "d3rlpy_v2": (writers.d3rlpy_v2, ("new_obs",)),
    "robomimic": (writers.robomimic, ("truncateds",)),
    "imitation": (writers.imitation, ()),
    "stable_baselines": (writers.stable_baselines, ("new_obs", "terminateds", "truncateds")),
    "ogbench": (writers.ogbench, ("rewards", "terminateds", "truncateds")),
    "exorl": (writers.exorl, ()),
    "dreamer": (functools.partial(writers.exorl, name="image"), ()),
    "plain_arrays": (writers.plain_arrays, ()),
}


@pytest.fixture(params=FORMATS)
def written(request, tmp_path):
    write, lacking = FORMATS[request.param]
    (tmp_path / "in").mkdir()
    write(EPISODES, tmp_path / "in")
    return tmp_path / "in", [{name: values for name, values in e.items() if name not in lacking} for e in EPISODES]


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
