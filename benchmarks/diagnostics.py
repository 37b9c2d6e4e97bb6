"""What `inspect`, `check` and the meters cost, and how well `check` finds planted defects."""

import shutil
import sys
from statistics import median
from subprocess import DEVNULL, check_call

import rlfeed
from benchmarks import data
from benchmarks.timing import compare, note, seconds
from rlfeed.config import make_config
from rlfeed.ingest.build import Builder
from rlfeed.ingest.runners import LocalRunner
from rlfeed.ingest.survey import data_files, survey
from rlfeed.sources.places import Place
from rlfeed.store.folder import Folder
from tests.support import defects

SEEDS = 20


def command(*arguments):
    return seconds(lambda: check_call([sys.executable, *map(str, arguments)], stdout=DEVNULL), 5)


def metering(folder):
    config, times = make_config(data.write_json(folder / "a.json", data.steps(500_000))), {False: [], True: []}
    files = data_files(survey(config), config)
    for profile in [False, True, True, False] * 25:
        builder = Builder(Folder(Place(str(folder / "metered")), False), config, LocalRunner(), profile=profile)
        times[profile].append(seconds(lambda builder=builder: builder.from_files(*files), 1))
        shutil.rmtree(folder / "metered")
    cost = median(on / off for off, on in zip(*times.values(), strict=True)) - 1
    return note("Ingest with queue sampling on", f"{cost:+.1%}", "under 2%", cost < 0.02)


def run(folder):
    table = data.steps(1_000_000)
    store = str(folder / "store")
    episodes = rlfeed.load(
        lambda: [
            data.arrow_table(table | {"obs": table["obs"] + n, "new_obs": table["new_obs"] + n}) for n in range(10)
        ]
    ).save(store)
    yield note("Statistics of 10M steps, computed once", f"{seconds(episodes.stats, 1):.1f} s")
    opening = command("-c", f"import rlfeed; len(rlfeed.load({store!r}))")
    yield compare(
        "`rlfeed inspect`, 10M steps", command("-m", "rlfeed", "inspect", store), "opening the store", opening, 0.7
    )
    plain = seconds(
        lambda: sum(batch["obs"].sum() for batch in episodes.batches(4096, shuffle=False, prefetch_bytes=0))
    )
    yield compare("`check`, 10M steps", seconds(lambda: rlfeed.check(episodes)), "one pass of batches", plain, 1 / 3)
    yield compare(
        "`rlfeed --help`", command("-m", "rlfeed", "--help"), "`import ray.data`", command("-c", "import ray.data"), 2
    )
    yield metering(folder)

    clean = defects.clean_pendulum()
    results = [
        (kind, defects.found_in(defects.planted(clean, kind, seed))) for kind in defects.KINDS for seed in range(SEEDS)
    ]
    missed = [kind for kind, found in results if kind not in found]
    alarms = [other for kind, found in results for other in found - {kind}]
    summary = f"{len(results) - len(missed)} found, {len(missed)} missed {set(missed) or ''}, "
    summary += f"{len(alarms)} false alarms {set(alarms) or ''}"
    yield note(f"`check` on {len(results)} planted defects", summary)
