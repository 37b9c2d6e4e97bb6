"""Run with `make bench`, or `python -m benchmarks [suite ...]`. Each suite gets a process of its own."""

import importlib
import logging
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from rlfeed.testing import loopback

SUITES = ("ingest", "reader", "sampling", "trainers", "service", "formats", "diagnostics", "shapes")


def run(suite):
    with tempfile.TemporaryDirectory(prefix="rlfeed-bench-") as folder:
        os.environ["RLFEED_CACHE_DIR"] = f"{folder}/cache"
        logging.disable(logging.WARNING)
        with loopback():
            module = importlib.import_module(f"benchmarks.{suite}")
            headings = getattr(module, "HEADINGS", ("Work", "rlfeed", "Peer", "Ratio", "Bar"))
            print(f"\n### {suite}\n\n| {' | '.join(headings)} |\n{'|---' * len(headings)}|", flush=True)
            for row in module.run(Path(folder)):
                print(row, flush=True)


if __name__ == "__main__":
    chosen = sys.argv[1:] or SUITES
    if unknown := set(chosen) - set(SUITES):
        sys.exit(f"Unknown suite {unknown}. There are: {', '.join(SUITES)}")
    if len(chosen) == 1:
        run(chosen[0])
    else:
        sys.exit(max(subprocess.call([sys.executable, "-m", "benchmarks", suite]) for suite in chosen))
