import copy
import json
import subprocess
import sys
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import rlfeed
from rlfeed.testing import make_episodes
from rlfeed.trainers.tensors import to_tensors
from rlfeed.trainers.torch import BatchDataset
from tests.support import of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def episodes():
    return of({"obs": np.arange(23.0), "actions": np.zeros(23, int)})


def values(batches):
    return [batch["obs"].tolist() for batch in batches]


def test_tensors_share_memory_and_doubles_are_cast():
    batch = next(of(make_episodes(obs={"a": (2,), "b": ((2,), np.float64)})).batches(4))
    tensors = to_tensors(batch)
    assert tensors["obs"]["a"].data_ptr() == batch["obs"]["a"].ctypes.data
    assert (tensors["obs"]["b"].dtype, tensors["terminateds"].dtype) == (torch.float32, torch.bool)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2, "multiprocessing_context": "fork"},
        {"num_workers": 3, "multiprocessing_context": "fork", "persistent_workers": True},
        {"num_workers": 2, "multiprocessing_context": "spawn"},
    ],
)
def test_the_same_epochs_with_any_workers(episodes, options):
    loader, feed = (
        DataLoader(BatchDataset(episodes, 3, seed=1), batch_size=None, **options),
        episodes.batches(3, seed=1),
    )
    assert len(loader) == 8
    assert [values(loader), values(loader)] == [values(feed), values(feed)]
    assert values(loader.dataset) == values(feed)


def test_the_seed_is_torchs(episodes):
    orders = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        orders.append(values(BatchDataset(episodes, 23)))
    assert orders[0] == orders[1] != orders[2]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("taken", [1, 4, 7, 8, 9])
def test_a_stateful_loader_resumes(episodes, workers, taken):
    def make():
        return StatefulDataLoader(BatchDataset(episodes, 3, seed=1), batch_size=None, num_workers=workers)

    first, second = make(), make()
    values(first)
    batches = iter(first)
    for _ in range(taken):
        next(batches, None)
    second.load_state_dict(first.state_dict())
    rest = [*values(batches), *values(first)]
    assert [*values(second), *values(second)][: len(rest)] == rest


def test_a_state_of_the_dataset_serves_any_workers(episodes):
    first, second = BatchDataset(episodes, 3), BatchDataset(episodes, 3, seed=9)
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    loader = DataLoader(second, batch_size=None, num_workers=2)
    assert [values(loader), values(loader)] == [values(batches), values(first)]


def test_a_device(episodes):
    assert next(iter(BatchDataset(episodes, 3, device="meta")))["obs"].device.type == "meta"
    with pytest.raises(rlfeed.ConfigError, match="num_workers=0"):
        values(DataLoader(BatchDataset(episodes, 3, device="meta"), batch_size=None, num_workers=1))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda(episodes):
    assert values(BatchDataset(episodes, 3, seed=0, device="cuda")) == values(episodes.batches(3, seed=0))


RANK = """
import copy
import json, sys, torch
from rlfeed.trainers.torch import BatchDataset
torch.manual_seed(int(sys.argv[2]))
torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}/group", rank=int(sys.argv[2]), world_size=2)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
seen = []
for batch in torch.utils.data.DataLoader(BatchDataset(sys.argv[1] + "/store", 5), batch_size=None, num_workers=2):
    model(batch["obs"][:, None]).sum().backward()
    seen.append(batch["obs"].tolist())
print(json.dumps(seen))
"""


def test_ddp_ranks_find_their_place_and_one_seed(episodes, tmp_path, monkeypatch):
    episodes.save(tmp_path / "store")
    ranks = [
        subprocess.Popen([sys.executable, "-c", RANK, tmp_path, str(rank)], stdout=subprocess.PIPE) for rank in (0, 1)
    ]
    first, second = (json.loads(rank.communicate(timeout=120)[0].splitlines()[-1]) for rank in ranks)
    assert len(first) == len(second) == 3
    assert sorted(value for batch in first + second for value in batch) == list(range(23))


def test_ranks_given_by_hand_share_a_seed(episodes):
    seen = []
    for rank in (0, 1):
        torch.manual_seed(rank)
        seen += [value for batch in values(BatchDataset(episodes, 3, rank=rank, world_size=2)) for value in batch]
    assert sorted(seen) == list(range(23))
    with pytest.raises(rlfeed.ConfigError, match="rank"):
        BatchDataset(episodes, 3, rank=1)


def test_a_copy_goes_on_to_new_epochs_under_workers(episodes):
    loader = DataLoader(copy.deepcopy(BatchDataset(episodes, 3, seed=1)), batch_size=None, num_workers=2)
    feed = episodes.batches(3, seed=1)
    assert [values(loader), values(loader)] == [values(feed), values(feed)]


def test_a_state_that_would_lose_samples_is_refused(episodes):
    first, second = (StatefulDataLoader(BatchDataset(episodes, n), batch_size=None, num_workers=2) for n in (1, 2))
    batches = iter(first)
    next(batches)
    with pytest.raises(rlfeed.ConfigError, match="StatefulDataLoader"):
        first.dataset.state_dict()
    second.load_state_dict(first.state_dict())
    with pytest.raises(rlfeed.ConfigError, match="= 1 again"):
        values(second)


def test_the_state_follows_the_next_epoch(episodes):
    dataset = BatchDataset(episodes, 1)
    values(dataset)
    values(DataLoader(dataset, batch_size=None, num_workers=2))
    assert dataset.state_dict()["position"] == 2 * 23
    next(iter(DataLoader(dataset, batch_size=None, num_workers=2)))
    assert dataset.state_dict()["position"] == 3 * 23
    dataset.set_epoch(0)
    assert dataset.state_dict()["position"] == 0


def test_an_endless_dataset_goes_on(episodes):
    dataset, feed = BatchDataset(episodes, 10, seed=0, epochs=None), episodes.batches(10, seed=0, epochs=None)
    assert values(islice(dataset, 8)) + values(islice(dataset, 8)) == values(islice(feed, 16))
