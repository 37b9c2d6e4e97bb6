"""Public data that other people recorded, and recordings made with each format's real writer."""

import json

import numpy as np
import pytest

import rlfeed
from rlfeed.batch import flatten, unbatch
from tests.support import SHARED, joined, needs_shared

pytestmark = needs_shared
EXPECTED = json.loads((SHARED / "expected.json").read_text()) if SHARED.exists() else []
RECORDINGS = sorted(folder.name for folder in SHARED.glob("recorded/*"))
CAUSES = {"rllib/cartpole/small-2019.json": "2019", "other/d4rl-empty.hdf5": "empty", "other/lfs-pointer.npz": "LFS"}


@pytest.mark.parametrize("entry", EXPECTED, ids=lambda entry: entry["path"])
def test_public_data(entry):
    if entry.get("refused"):
        with pytest.raises(rlfeed.DataError, match=CAUSES[entry["path"]]):
            rlfeed.load(SHARED / entry["path"])
        return
    episodes = rlfeed.load(SHARED / entry["path"], columns=entry.get("columns"))
    assert (len(episodes), episodes.num_steps) == (entry["episodes"], entry["steps"])
    for name in ("obs", "actions", "rewards"):
        assert joined(episodes, name).sum(dtype=float) == pytest.approx(entry[f"{name}_sum"], rel=1e-9)


def numbers(value):
    """One step's value as a flat list, with dict keys sorted."""
    if isinstance(value, dict):
        return [number for key in sorted(value) for number in numbers(value[key])]
    return (
        [n for member in value for n in numbers(member)]
        if isinstance(value, list | tuple)
        else np.ravel(value).tolist()
    )


def as_truth(name, episode):
    obs = [numbers(step) for step in unbatch(episode["obs"])]
    if "new_obs" in episode and "d3rlpy" not in name:
        obs.append(numbers(list(unbatch(episode["new_obs"]))[-1]))
    actions = [numbers(step) for step in unbatch(episode["actions"])]
    if "old_dict" in name:
        actions = [[row[0], *np.clip(row[1:], -1, 1)] for row in actions]
    return obs, actions, episode["rewards"].tolist(), episode["terminateds"][-1], episode["truncateds"][-1]


@pytest.mark.parametrize("name", RECORDINGS)
def test_recordings_match_their_truth(name):
    folder = SHARED / "recorded" / name
    truth = json.loads((folder / "truth.json").read_text())
    episodes = rlfeed.load(next(path for path in folder.iterdir() if path.stem != "truth"))
    if "two_samples" in name:
        assert episodes.num_steps == 161
        episodes = episodes.select(rlfeed.check(episodes).without("duplicate_episode"))
    assert (len(episodes), episodes.num_steps) == (truth["n_episodes"], truth["steps"])
    if "image" in name:
        frames = np.concatenate([np.concatenate([e["obs"], e["new_obs"][-1:]]) for e in episodes])
        assert any(np.array_equal(frames, stored) for stored in np.load(folder / "truth.npz").values())
        return
    if "flat" in name:
        assert list(flatten(episodes[0]["obs"])) == [()]
    found = sorted(as_truth(name, episode) for episode in episodes)
    wanted = sorted(truth["episodes"], key=lambda episode: [numbers(step) for step in episode["obs"]])
    for (obs, actions, rewards, terminated, truncated), true in zip(found, wanted, strict=True):
        true_obs = [numbers(step) for step in true["obs"]]
        np.testing.assert_array_equal(obs, true_obs[:-1] if "d3rlpy" in name else true_obs)
        np.testing.assert_allclose(actions, [numbers(step) for step in true["actions"]], atol=1e-6)
        assert (rewards, terminated) == (true["rewards"], true["terminated"])
        assert truncated == true["truncated"] or ("d3rlpy" in name and terminated)


def test_multi_agent_index_and_policies():
    path = SHARED / "recorded/old_multiagent/data"
    episodes = rlfeed.load(path)
    rows = sorted((row["env_episode"], row["agent"], row["policy"]) for row in episodes.index.to_pylist())
    assert rows == [(number, agent, policy) for number in range(3) for agent, policy in ((0, "pa"), (1, "pb"))]
    with pytest.raises(rlfeed.DataError, match="policy="):
        episodes.batches(4)
    assert next(rlfeed.load(path, policy="pb").batches(4))["obs"].shape == (4, 2)
    assert len(episodes.select(policy="pa")) == 3


def test_values_that_are_not_finite_survive():
    episode = rlfeed.load(SHARED / "recorded/old_vector_spanning_nan/data")[0]
    np.testing.assert_array_equal(episode["extra"][:8], [0, 0.5, 1, np.nan, 2, np.inf, 3, -np.inf])


@pytest.mark.parametrize(
    "path", ["cartpole/large.json", "cartpole/small.json", "pendulum/large.json", "pendulum/small.json"]
)
def test_equal_to_rllibs_reader(path):
    from ray.rllib.offline import JsonReader

    theirs, ours = list(JsonReader(str(SHARED / "rllib" / path)).read_all_files()), rlfeed.load(SHARED / "rllib" / path)
    for name in theirs[0].keys() - {"eps_id"}:
        np.testing.assert_array_equal(joined(ours, name), joined(theirs, name), err_msg=name)
    assert ours.index["source_id"].take(joined(ours, "eps_id")).to_pylist() == joined(theirs, "eps_id").tolist()
