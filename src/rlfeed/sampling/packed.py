"""Finished samples, a row each, in a file in the cache.

A small sample costs what its cache misses cost. In the store each column is a miss of its own, and here
one row is read. Making the file takes about as long as one epoch, so it is made once an epoch has passed.
"""

from __future__ import annotations

import os
from collections.abc import Callable

import numpy as np

from rlfeed import arrow
from rlfeed.batch import Array
from rlfeed.sampling import kernels
from rlfeed.sampling.buffers import Buffers
from rlfeed.sampling.columns import Leaves
from rlfeed.store.cache import CacheEntry, size_limit

VERSION = 1
"""Raise it with any change to what a sample holds, or to the rows."""
WORTHWHILE_AFTER = 2**20
"""Samples to serve, at the least, before packing."""
_MOST_ROW_BYTES = 512
_MOST_BYTES = 2**31
_WRITTEN_AT_ONCE = 4 * 2**20


def row_type(example: Leaves) -> np.dtype[np.void]:
    """A row for one sample, padded so that it touches as few cache lines as can be."""
    fields = np.dtype([(str(place), leaf.dtype, leaf.shape[1:]) for place, leaf in enumerate(example.values())])
    size = -(-fields.itemsize // 64) * 64 if fields.itemsize > 32 else 1 << (fields.itemsize - 1).bit_length()
    names = list(fields.names or ())
    return np.dtype({"names": names, "formats": [fields[name] for name in names], "itemsize": size})


def can_pack(example: Leaves, samples: int) -> bool:
    """Only small samples gain, and only while the file stays in memory beside the trainer."""
    if any(leaf.dtype == object or not leaf.size for leaf in example.values()):
        return False
    memory, row_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), row_type(example).itemsize
    return row_bytes <= _MOST_ROW_BYTES and samples * row_bytes <= min(_MOST_BYTES, memory // 16, size_limit() // 4)


class PackedSamples:
    def __init__(self, entry: CacheEntry, samples: int, read: Callable[[Array], Leaves]) -> None:
        """`read` gives the leaves of the samples with these numbers. Raises OSError if the disk is full."""
        example, path = read(np.zeros(1, np.int64)), entry.path / "samples"
        self._entry, self._row, self._buffers = entry, row_type(example), Buffers()
        self._leaves = [(key, leaf.dtype, leaf.shape[1:]) for key, leaf in example.items()]
        self._widths = np.array([leaf.nbytes for leaf in example.values()])
        with entry.exclusive("samples"):
            if not path.exists() or path.stat().st_size != samples * self._row.itemsize:
                try:
                    self._write(f"{path}.part", samples, read)
                    os.replace(f"{path}.part", path)
                finally:
                    path.with_suffix(".part").unlink(missing_ok=True)
                entry.settle()
        self._table = arrow.map_file(str(path))
        self._unpack = kernels.unpacker(tuple(self._widths.tolist()), self._row.itemsize)
        self.take(np.zeros(1, np.int64))  # compiles it here, and not in the feed's threads

    def take(self, samples: Array) -> Leaves:
        sizes = (self._widths * len(samples) + 63) & -64
        starts, out = sizes.cumsum() - sizes, self._buffers.take(int(sizes.sum()))
        self._unpack(self._table.address, samples, starts + out.ctypes.data)
        places = zip(self._leaves, starts.tolist(), strict=True)
        return {key: np.ndarray((len(samples), *shape), dtype, out, start) for (key, dtype, shape), start in places}

    def _write(self, path: str, samples: int, read: Callable[[Array], Leaves]) -> None:
        rows = np.zeros(min(_WRITTEN_AT_ONCE // self._row.itemsize, samples), self._row)
        with open(path, "wb") as stream:
            for start in range(0, samples, len(rows)):
                count = min(len(rows), samples - start)
                for place, leaf in enumerate(read(np.arange(start, start + count)).values()):
                    rows[str(place)][:count] = leaf
                stream.write(rows[:count].view(np.uint8).data)
            stream.flush()
            os.fsync(stream.fileno())
