import numpy as np
import pytest
from gymnasium import spaces

from rlfeed.batch import unbatch
from rlfeed.formats.json_lines import Json
from rlfeed.testing import LoaderError, assert_same_episodes, check_loader, make_episodes, run_on_workers
from tests.support import DATA, defects


def test_makers_are_seeded_and_fit_the_spaces():
    space = spaces.Dict({"a": spaces.MultiBinary(3), "b": spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (2,))])})
    made = make_episodes([4, 2], obs=space, seed=1)
    assert all(space.contains(obs) for obs in unbatch(made[0]["obs"]))
    assert_same_episodes(make_episodes([4, 2], obs=space, seed=1), made)
    with pytest.raises(AssertionError, match="episode 0"):
        assert_same_episodes(make_episodes([4, 2], obs=space, seed=2), made)


def problems(source):
    with pytest.raises(LoaderError) as caught:
        check_loader(source)
    return list(caught.value.problems)


def test_check_loader(monkeypatch):
    assert len(check_loader(make_episodes)) == 3
    assert problems(lambda: make_episodes(seed=np.random.SeedSequence().entropy)) == ["repeatable"]
    assert problems(lambda: [e | {"new_obs": e["obs"]} for e in defects.clean_pendulum()]) == ["aligned"]
    read = Json.read
    monkeypatch.setattr(
        Json, "read", lambda self, split, reading: iter(()) if split.part > 5 else read(self, split, reading)
    )
    assert problems(DATA / "pendulum.json") == ["complete"]


def test_run_on_workers():
    assert run_on_workers(lambda shard: shard[0]["eps_id"][0], DATA / "pendulum.json", 3) == [0, 4, 8]
    with pytest.raises(ZeroDivisionError):
        run_on_workers(lambda shard: 1 / 0, make_episodes)
