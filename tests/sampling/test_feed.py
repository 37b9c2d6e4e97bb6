import gc
import json
import multiprocessing
import pickle
import random
import threading
import time
import tracemalloc
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from scipy import stats

import rlfeed
from rlfeed.sampling.order import derive, shuffled
from rlfeed.testing import make_episodes
from tests.support import joined, of, python


def ids(count, first=0):
    return of({"obs": np.arange(first, first + count), "actions": np.zeros(count), "eps_id": np.arange(count) // 7})


def values(batches):
    return [batch["obs"].tolist() for batch in batches]


def global_batches(make, world_size, state=None, most=None):
    ranks = [make(rank=rank, world_size=world_size) for rank in range(world_size)]
    for feed in ranks if state else ():
        feed.load_state_dict(json.loads(json.dumps(state)))
    own = [values(islice(feed, most)) for feed in ranks]
    assert all(all(batches) for batches in own)
    return [[v for batches in own for batch in batches[k : k + 1] for v in batch] for k in range(len(own[0]))]


@pytest.mark.parametrize("size", [1, 2, 3, 7, 17, 97, 257, 1025, 4097, 7919, 65537])
def test_each_epoch_is_a_new_permutation(size):
    epochs = shuffled(np.arange(4 * size), size, 5).reshape(4, size)
    assert (np.sort(epochs) == np.arange(size)).all()
    assert size < 7 or len({tuple(epoch) for epoch in epochs} | {tuple(range(size))}) == 5


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_all_permutations_of_a_few_are_equally_likely(size):
    counts = Counter(map(tuple, shuffled(np.arange(30_000 * size), size, 1).reshape(-1, size).tolist()))
    assert len(counts) == np.prod(range(1, size + 1))
    assert stats.chisquare(list(counts.values())).pvalue > 1e-4


@pytest.mark.parametrize("size", [17, 97, 1025, 4097, 7919, 65537, 2**33 + 1])
def test_places_and_neighbours_are_independent(size):
    firsts = np.array([shuffled(np.array([0, 1]), size, derive(seed)) for seed in range(6000)])
    for drawn, span in ((firsts[:, 0], size), ((firsts[:, 1] - firsts[:, 0]) % size - 1, size - 1)):
        edges = np.ceil(np.linspace(0, span, 17))
        assert stats.chisquare(np.histogram(drawn, edges)[0], np.diff(edges) / span * 6000).pvalue > 1e-4
    order = shuffled(np.arange(min(size, 60_000)), size, 1)
    for lag in (1, 2, 64, 256) if size > 1000 else ():
        grid = np.histogram2d(order[:-lag], order[lag:], 6, [(0, size)] * 2)[0]
        assert stats.chi2_contingency(grid).pvalue > 1e-4


def test_the_order_never_changes_between_releases():
    assert values(ids(10).batches(10, seed=0)) == [[3, 8, 7, 2, 1, 9, 4, 6, 5, 0]]


def test_seeds_and_epochs():
    episodes, before = ids(100), (random.getstate(), np.random.get_state()[1].tolist())
    feed = episodes.batches(100, seed=0)
    (first,), (second,) = values(feed), values(feed)
    assert sorted(first) == sorted(second) == list(range(100)) != first != second
    assert values(episodes.batches(100, seed=0, epochs=2)) == [first, second]
    assert values(episodes.batches(100)) != values(episodes.batches(100))
    assert joined(islice(episodes.batches(30, seed=0, epochs=None), 6), "obs").tolist() == (first + second)[:180]
    assert before == (random.getstate(), np.random.get_state()[1].tolist())


@pytest.mark.parametrize("size", [5, 6, 12, 13, 14, 15, 23])
@pytest.mark.parametrize("world_size", [1, 2, 3, 5])
def test_all_ranks_get_as_many_batches(size, world_size):
    feeds = [ids(size).batches(2, seed=0, rank=rank, world_size=world_size) for rank in range(world_size)]
    batches = [values(feed) for feed in feeds]
    assert {len(own) for own in batches} == {len(feeds[0])}
    assert sorted(v for own in batches for batch in own for v in batch) == list(range(size))
    if size >= 2 * world_size:
        whole = values(ids(size).batches(2, seed=0, world_size=world_size, drop_last=True, epochs=2))
        assert list(map(len, whole)) == [2] * (size // (2 * world_size) * 2)


SOURCES = {
    "plain": lambda: (ids(47), {}),
    "endless": lambda: (ids(23), {"epochs": None}),
    "in order": lambda: (ids(47), {"shuffle": False}),
    "blocks": lambda: (ids(47), {"shuffle": rlfeed.Blocks(72, 216)}),
    "weighted": lambda: (ids(47), {"weights": np.arange(47)}),
    "mixed": lambda: (rlfeed.mix([ids(9), ids(38, 100)], [0.4, 0.6]), {}),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_resume_from_every_step_on_any_number_of_ranks(kind):
    source, options = SOURCES[kind]()
    options = {"epochs": 2} | options
    feed = source.batches(3, seed=4, world_size=2, **options)
    whole = global_batches(lambda **place: source.batches(3, seed=4, **place, **options), 2, most=16)
    for done in range(len(whole) + 1):
        remainder = [value for batch in whole[done:] for value in batch]
        for world_size in (1, 2, 3, 5):
            resumed = global_batches(
                lambda **place: source.batches(2, seed=99, **place, **options), world_size, feed.state_dict(), 60
            )
            flat = [value for batch in resumed for value in batch]
            assert (flat if options["epochs"] else flat[: len(remainder)]) == remainder
        next(feed, None)


def test_global_batches_stay_the_same_on_more_workers():
    episodes = ids(24)
    feed = episodes.batches(3, seed=0, world_size=2)
    next(feed), next(feed)
    resumed = global_batches(lambda **place: episodes.batches(2, seed=0, **place), 3, feed.state_dict())
    assert resumed == values(episodes.batches(6, seed=0))[2:]


def test_goals_resume_too():
    episodes = of(make_episodes([9, 9]))
    feed, other = (episodes.batches(4, rlfeed.Goals()) for _ in range(2))
    next(feed)
    other.load_state_dict(feed.state_dict())
    np.testing.assert_array_equal(joined(other, "goals"), joined(feed, "goals"))


def test_a_state_refuses_other_data():
    state = ids(20).batches(2).state_dict()
    ids(20).batches(5).load_state_dict(state)
    changed = of({"obs": np.arange(20), "actions": np.arange(20) == 3, "eps_id": np.arange(20) // 7})
    for feed in (changed.batches(2), ids(20)[::-1].batches(2), ids(20).batches(2, rlfeed.Windows(2))):
        with pytest.raises(rlfeed.ConfigError, match="state"):
            feed.load_state_dict(state)


def test_a_feed_survives_pickling_and_a_fork():
    feed = ids(5000).batches(3, epochs=None)
    next(feed)
    copy, (reader, writer) = pickle.loads(pickle.dumps(feed)), multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=lambda: writer.send(values(islice(feed, 3000))))
    child.start()
    assert reader.poll(60)
    assert reader.recv() == values(islice(copy, 3000)) == values(islice(feed, 3000))
    child.join()


def test_a_batch_belongs_to_the_caller():
    feed = of(make_episodes([900], obs=(200,))).batches(100, seed=0, epochs=None)
    kept = next(feed)["obs"][3:]
    kept[:] = 7
    assert not any((batch["obs"] == 7).any() for batch in islice(feed, 600))
    assert (kept == 7).all()


def test_memory_levels_off_and_threads_end():
    episodes = of(make_episodes([100], obs=((128, 128), np.uint8)))
    threads = threading.active_count()
    tracemalloc.start()
    feed = episodes.batches(100, seed=0, epochs=1000, prefetch_bytes=2**23)
    assert sum(1 for _ in feed) == 1000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**23 + 4 * 100 * 2 * 128**2
    next(feed)
    del feed
    gc.collect()
    time.sleep(0.5)
    assert threading.active_count() <= threads


def test_a_mix_holds_its_shares_throughout():
    sources = {"a": ids(50), "b": ids(500, 1000), "c": ids(2450, 5000)}
    names = joined(rlfeed.mix(sources, {"a": 5, "b": 3, "c": 2}).batches(100, seed=0), "source")
    for tenth in (names[:300], names[-300:]):
        assert [(tenth == name).sum() for name in "abc"] == pytest.approx([150, 90, 60], abs=1)


def test_a_mix_of_unequal_sources_with_clashing_ids():
    batch = next(rlfeed.mix([ids(10), ids(1000)]).batches(1000, columns=["obs", "eps_id"], seed=0))
    small = batch["source"] == 0
    assert Counter(batch["obs"][small].tolist()) == dict.fromkeys(range(10), 50)
    assert len(set(batch["obs"][~small])) == 500
    assert not set(batch["eps_id"][small]) & set(batch["eps_id"][~small])
    with pytest.raises(rlfeed.ConfigError, match="differ in shape"):
        rlfeed.mix([of(make_episodes(obs=(n,))) for n in (2, 3)]).batches(2)


@pytest.mark.parametrize("size", [1, 10, 997, 20_000])
def test_a_block_shuffle_gives_each_sample_once_from_few_blocks(size):
    first, second = values(ids(size).batches(size, shuffle=rlfeed.Blocks(2400, 24_000), seed=0, epochs=2))
    assert sorted(first) == sorted(second) == list(range(size))
    if size == 20_000:
        assert first != second
        assert 10 <= len({value // 100 for value in first[:1000]}) <= 20


def test_kept_kernels_load_without_the_compiler(tmp_path):
    of(make_episodes()).save(tmp_path)
    code = (
        f"import sys, rlfeed; next(rlfeed.load({str(tmp_path)!r}).batches(2)); print('numba.np.linalg' in sys.modules)"
    )
    python("-c", code)
    assert python("-c", code).stdout.strip() == "False"


def test_numpy_arguments_give_a_plain_state():
    weights, two = np.ones(3), np.int64(2)
    feed = ids(20).batches(two, rlfeed.Windows(two), seed=0, rank=two - 1, world_size=two, weights=weights)
    feed.seek(two)
    next(feed)
    weights[0] = 5
    plain = ids(20).batches(2, rlfeed.Windows(2), rank=1, world_size=2, seed=0, weights=[1, 1, 1])
    plain.load_state_dict(json.loads(json.dumps(feed.state_dict())))
    assert values(pickle.loads(pickle.dumps(feed))) == values(plain) == values(feed)


@pytest.mark.parametrize(
    ("name", "sample"),
    [("mask", rlfeed.Windows(1)), ("goals", rlfeed.Goals()), ("discounts", rlfeed.Transitions(2)), ("source", None)],
)
def test_a_stored_column_is_not_silently_hidden(name, sample):
    episodes = of({"obs": np.arange(3), "actions": np.zeros(3), name: [7, 8, 9]})
    source, sample = (episodes, sample) if sample else (rlfeed.mix([episodes]), rlfeed.Transitions())
    with pytest.raises(rlfeed.ConfigError, match=f"{name}_in_source"):
        source.batches(3, sample, columns=["obs", name])
    batch = next(source.batches(3, sample, columns=f"{name}_in_source", shuffle=False))
    assert name in batch and batch[f"{name}_in_source"].ravel().tolist() == [7, 8, 9]


def test_stored_next_actions_go_with_the_successor():
    episodes = of([{"obs": np.arange(5), "actions": np.arange(4.0), "next_actions": np.arange(1.0, 5)}])
    options = {"columns": ["new_obs", "next_actions"], "shuffle": False, "normalize": ["actions"]}
    batch = next(episodes.batches(4, rlfeed.Transitions(3), **options))
    np.testing.assert_allclose(episodes.stats().denormalize("actions", batch["next_actions"]), batch["new_obs"])


@pytest.mark.parametrize("option", [{"normalize": True}, {"prefetch_bytes": None}, {"weights": ["a", "b", "c"]}])
def test_options_of_the_wrong_kind(option):
    with pytest.raises(rlfeed.ConfigError, match=next(iter(option))):
        ids(20).batches(2, **option)
