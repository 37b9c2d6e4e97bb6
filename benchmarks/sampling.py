"""Batches from a memory-mapped store of several files, against samplers that hold their data in RAM."""

import numpy as np

import rlfeed
from benchmarks import data, peers
from benchmarks.timing import compare, in_new_process, note, rate, seconds
from rlfeed import Goals, Transitions, Windows

UNIT = "steps/s"
_FIRST_BATCH = """
import time
start = time.perf_counter()
import rlfeed
next(rlfeed.load({store!r}).batches(256))
print(time.perf_counter() - start)
"""


def store(table, path):
    return rlfeed.load(lambda: table).save(path, shards=4)


def ours(episodes, size, sample=None, steps=1, **options):
    """The steady rate, which starts once an epoch has passed and small samples have been packed."""
    feed = episodes.batches(size, sample or Transitions(), seed=0, epochs=None, **options)
    rate(feed, size * steps, 0.3)
    return rate(feed, size * steps)


def first_epoch(episodes, size):
    return episodes.num_steps / seconds(lambda: sum(1 for _ in episodes.batches(size, seed=0)), 9)


def fastest(rates):
    return max(((name, value) for name, value in rates.items() if value), key=lambda pair: pair[1])


def libraries(table, size):
    return {"TorchRL": rate(peers.torchrl(table, size), size), "cpprb": rate(peers.cpprb_buffer(table, size), size)}


def run(folder):
    table = data.steps(1_000_000)
    episodes = store(table, folder / "usual")
    for size in (256, 4096):
        speed = ours(episodes, size)
        yield compare(f"Transitions, batch {size:,}", speed, *fastest(libraries(table, size)), 15, UNIT)
        yield compare(
            f"Transitions, batch {size:,}",
            speed,
            "`np.take`",
            rate(peers.numpy_take({name: table[name] for name in peers.COLUMNS}, size), size),
            3,
            UNIT,
        )

    folding = {
        "cpprb": rate(peers.cpprb_buffer(table, 256, n_step=3), 256),
        "d3rlpy": peers.d3rlpy((17,), 1_000_000, "MultiStepTransitionPicker(3, 0.99)"),
    }
    yield compare("3-step transitions, batch 256", ours(episodes, 256, Transitions(3)), *fastest(folding), 10, UNIT)
    sliced = rate(peers.torchrl(table, 64, window=32), 2048)
    yield compare("Windows, 64 x 32", ours(episodes, 64, Windows(32), 32), "SliceSampler", sliced, 12, UNIT)

    plain = ours(episodes, 256)
    others = {
        "The first epoch, set-up included": first_epoch(episodes, 256),
        "Goals": ours(episodes, 256, Goals()),
        "Normalised observations": ours(episodes, 256, normalize=["obs"]),
        "Weighted by episode": ours(episodes, 256, weights=np.arange(len(episodes))),
        "A mix of two": ours(rlfeed.mix(episodes.split(0.5)), 256),
        "Block shuffle": ours(episodes, 256, shuffle="blocks"),
        "`prefetch_bytes=0` (one thread)": ours(episodes, 256, prefetch_bytes=0),
    }
    for name, speed in others.items():
        yield compare(f"{name}, batch 256", speed, "plain transitions", plain, None, UNIT)

    code = _FIRST_BATCH.format(store=str(folder / "usual"))
    wait = float(np.median([in_new_process(code) for _ in range(5)]))
    yield note("First batch in a new process, imports included", f"{wait:.2f} s", "under 1 s", wait < 1)

    for width, length in ((4, 1000), (400, 1000), (17, 10), (17, 10_000)):
        table = data.steps(1_000_000, length, obs=(width,))
        speed = ours(store(table, folder / f"{width}-{length}"), 256)
        work = f"Transitions, {width} floats, episodes of {length:,}"
        yield compare(work, speed, *fastest(libraries(table, 256)), None, UNIT)

    yield from frames(folder)


def frames(folder):
    table = data.steps(50_000, obs=((84, 84), np.uint8))
    speed = ours(store(table, folder / "frames"), 256, Transitions(frame_stack=4))
    stacking = {
        "cpprb": rate(peers.cpprb_buffer(table, 256, stack=4), 256),
        "d3rlpy": peers.d3rlpy((1, 84, 84), 50_000, "FrameStackTransitionPicker(4)", dtype="uint8"),
    }
    yield compare("84 x 84 frames, stack of 4", speed, *fastest(stacking), 2, UNIT)
    places = np.random.default_rng(0)

    def copy():
        start = places.integers(40_000)
        return table["obs"][start : start + 256 * 8].copy()

    yield compare("84 x 84 frames, stack of 4", speed, "a plain copy", rate(copy, 256), 0.7, UNIT)
