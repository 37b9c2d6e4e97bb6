import json
import os
from pathlib import Path

import numpy as np
import pytest

import rlfeed
from rlfeed.testing import make_episodes
from rlfeed.trainers.lightning import EpisodeDataModule
from tests.support import of, python
from tests.trainers.lightning_run import fit

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # seed_everything leaves its seed there
    of({"obs": np.arange(55.0), "actions": np.zeros(55), "eps_id": np.arange(55) // 11}).save(tmp_path / "store")
    return tmp_path / "store"


def test_validation_is_by_episode_and_sanity_steps_change_nothing(store, tmp_path):
    none, two = (fit(store, tmp_path, num_sanity_val_steps=steps) for steps in (0, 2))
    assert none.trained == two.trained != fit(store, tmp_path, seed=1).trained
    assert none.trained[:6] != none.trained[6:]
    trained = [value for batch in none.trained[:6] for value in batch]
    assert sorted(trained + none.validated[:11]) == list(range(55))
    assert len({value // 11 for value in none.validated}) == 1
    assert len(fit(store, tmp_path, validation=0).trained) == 14


@pytest.mark.parametrize(
    ("options", "steps"), [({"max_steps": 3}, 3), ({"limit_train_batches": 4}, 8), ({"stop_at": 9}, 9)]
)
def test_stopping_in_mid_epoch(store, tmp_path, options, steps):
    assert fit(store, tmp_path, **options).trained == fit(store, tmp_path).trained[:steps]


def test_every_checkpoint_resumes_with_the_very_next_batch(store, tmp_path):
    whole = fit(store, tmp_path / "a").trained
    for step in range(1, 12):
        assert fit(store, tmp_path / "b", seed=5, resume=tmp_path / f"a/step={step}.ckpt").trained == whole[step:], step


def test_resuming_on_two_processes(store, tmp_path):
    def on_two(folder, *resume):
        python(Path(__file__).with_name("lightning_run.py"), store, tmp_path / folder, *resume, timeout=200)
        first, second = (json.loads((tmp_path / folder / f"{rank}.json").read_text()) for rank in (0, 1))
        return [ours + theirs for ours, theirs in zip(first, second, strict=True)]

    whole = fit(store, tmp_path / "one").trained
    assert on_two("two", tmp_path / "one/step=2.ckpt") == whole[2:]
    assert on_two("again", tmp_path / "two/step=8.ckpt") == whole[8:]
    assert fit(store, tmp_path / "back", resume=tmp_path / "two/step=4.ckpt").trained == whole[4:]


def test_weights_and_mixes_are_split_with_the_episodes():
    episodes = of(make_episodes([3] * 8))
    for weights in (np.arange(8) % 2, np.arange(24) // 3 % 2):
        module = EpisodeDataModule(episodes, 50, validation=0.25, weights=weights, columns=["eps_id"])
        drawn = {number for batch in module.train_dataloader() for number in batch["eps_id"].tolist()}
        assert drawn == {number for number in module.parts[0].index["eps_id"].to_pylist() if number % 2}
    module = EpisodeDataModule(rlfeed.mix(episodes.split(0.5)), 50, validation=0.25, normalize=["obs"])
    (training,), (validation,) = module.train_dataloader(), module.val_dataloader()
    assert (training["source"].bincount().tolist(), validation["source"].bincount().tolist()) == ([9, 9], [3, 3])
    assert training["obs"].mean().abs() < 1e-5
