"""RLlib's packed cells: base64 of LZ4 of a pickle. Decoding never runs code from them."""

from __future__ import annotations

import functools
import io
import itertools
import pickle
import pickletools
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import lz4.frame
import numpy as np
import pyarrow as pa
import pybase64

from rlfeed.batch import Array, Key, flatten, map_leaves, nest, unbatch
from rlfeed.errors import DataError, brief

PACKED_PREFIX = "BCJNG"
"""The LZ4 frame's magic number, in base64."""
_LZ4_BEST_RATIO = 256
_SMALL_PICKLE = 4096
_MANY_FRAMES, _SIZED_HEADER = 32, 14
_KEPT_TEMPLATES = 1024


def is_packed(cell: object) -> bool:
    return isinstance(cell, str) and cell.startswith(PACKED_PREFIX)


def pack(value: Any) -> str:
    """RLlib's packed form of arrays and plain containers."""
    return deflate([pickle.dumps(value, protocol=5)])[0]


def deflate(blobs: Iterable[bytes]) -> list[str]:
    return list(map(pybase64.b64encode_as_string, map(lz4.frame.compress, blobs)))


def pickle_rows(columns: Any) -> list[bytes]:
    """A pickle of each row of nested columns. Where they hold only numbers, the first is a mould for the rest."""
    blobs = (pickle.dumps(row, protocol=5) for row in unbatch(columns))
    first, leaves = next(blobs), flatten(columns)
    if len(first) > _SMALL_PICKLE or any(leaf.dtype.kind not in "biuf" for leaf in leaves.values()):
        return [first, *blobs]
    template = _learn(first, next(unbatch(columns)), _vet(first))
    return template.filled(first, leaves) if template else [first, *blobs]


def inflate(cells: Sequence[Any], limit: int) -> list[bytes]:
    """The pickles in packed cells."""
    try:
        frames = list(map(pybase64.b64decode, cells))
        if max(map(len, frames)) * _LZ4_BEST_RATIO < limit:
            return _inflate_together(frames) or list(map(lz4.frame.decompress, frames))
        return [_inflate_within(frame, limit) for frame in frames]
    except DataError:
        raise
    except (ValueError, TypeError, RuntimeError, MemoryError, SystemError, OverflowError) as error:
        raise DataError(f"is a damaged packed value ({error})") from None


def _inflate_together(frames: list[bytes]) -> list[bytes] | None:
    """Many small frames that declare one size, as one stream: a call for each costs more than its decoding."""
    if len(frames) < _MANY_FRAMES or len(set(map(itemgetter(slice(_SIZED_HEADER)), frames))) > 1:
        return None
    size = lz4.frame.get_frame_info(frames[0])["content_size"]
    if not 0 < size <= _SMALL_PICKLE:
        return None
    try:
        data = pa.CompressedInputStream(pa.BufferReader(b"".join(frames)), "lz4").read(size * len(frames) + 1)
    except (OSError, pa.ArrowException):
        return None
    return np.frombuffer(data, f"V{size}").tolist() if len(data) == size * len(frames) else None


def _inflate_within(frame: bytes, limit: int) -> bytes:
    if lz4.frame.get_frame_info(frame)["content_size"] <= limit:
        with lz4.frame.open(io.BytesIO(frame)) as stream:
            try:
                stream.seek(limit)  # counts, and keeps nothing
                if not stream.read(1):
                    return bytes(lz4.frame.decompress(frame))
            except EOFError as error:
                raise ValueError(error) from None
    raise DataError(f"unpacks to more than {limit:,} bytes. If that is right, raise `limits.array_bytes`.")


def unpickle(blob: bytes) -> Any:
    """The arrays and plain containers in a pickle. Raises DataError, by name, for anything else."""
    template = _template_for(blob)
    return nest(template.arrays(blob)) if template else _unpickle_and_learn(blob)


def unpickle_alike(blobs: Sequence[bytes]) -> dict[Key, Array] | None:
    """Leaves of shape [len(blobs), ...], if the pickles differ only in their arrays' contents."""
    if len(blobs[0]) > _SMALL_PICKLE or len(set(map(len, blobs))) > 1:
        return None
    unpickle(blobs[0])
    template = _template_for(blobs[0])
    return template.stacked(blobs) if template else None


@dataclass(frozen=True)
class _Template:
    """A pickle that was decoded once. Another with the same bytes around its arrays only needs slicing."""

    frame: tuple[tuple[int, bytes], ...]
    leaves: tuple[tuple[Key, int, int, np.dtype[Any], tuple[int, ...]], ...]

    def arrays(self, blob: bytes) -> dict[Key, Array]:
        view = memoryview(blob)
        return {key: np.frombuffer(view[a:b], dtype).reshape(shape) for key, a, b, dtype, shape in self.leaves}

    def stacked(self, blobs: Sequence[bytes]) -> dict[Key, Array] | None:
        rows = np.frombuffer(b"".join(blobs), np.uint8).reshape(len(blobs), -1)
        if any((rows[:, at : at + len(part)] != np.frombuffer(part, np.uint8)).any() for at, part in self.frame):
            return None
        return {
            key: rows[:, a:b].copy().view(dtype).reshape(len(blobs), *shape) for key, a, b, dtype, shape in self.leaves
        }

    def filled(self, blob: bytes, leaves: dict[Key, Array]) -> list[bytes]:
        """The inverse of `stacked`."""
        rows = np.tile(np.frombuffer(blob, np.uint8), (len(next(iter(leaves.values()))), 1))
        for key, start, stop, _, _ in self.leaves:
            rows[:, start:stop] = np.ascontiguousarray(leaves[key]).reshape(len(rows), -1).view(np.uint8)
        return list(rows.view(f"V{len(blob)}").ravel().tolist())


_templates: dict[int, _Template] = {}


def _template_for(blob: bytes) -> _Template | None:
    template = _templates.get(len(blob))
    return template if template and all(blob.startswith(part, at) for at, part in template.frame) else None


def _unpickle_and_learn(blob: bytes) -> Any:
    if not blob.startswith(b"\x80"):
        raise DataError(
            "is packed, but not as a pickle. RLlib wrote that in 2019, with the since removed "
            "`pyarrow.serialize`. Read it with a Ray of that time and write it again."
        )
    try:
        with warnings.catch_warnings(action="ignore"):
            payloads = _vet(blob)
            value = _Resolver(len(blob)).resolve(_AllowListUnpickler(io.BytesIO(blob)).load())
    except DataError:
        raise
    except Exception as error:  # a damaged pickle can fail in any way
        raise DataError(f"is a damaged pickle ({type(error).__name__}: {error})") from None
    if template := _learn(blob, value, payloads):
        if len(_templates) >= _KEPT_TEMPLATES:
            _templates.clear()
        _templates[len(blob)] = template
    return value


def _vet(blob: bytes) -> list[tuple[int, int]]:
    """Where the pickle's byte strings lie. Refuses a memo index that would allocate gigabytes."""
    payloads = []
    operations = list(pickletools.genops(blob))
    for (operation, argument, _), (_, _, end) in itertools.pairwise(operations):
        if operation.name.endswith("PUT") and argument > len(blob):  # type: ignore[operator]
            raise ValueError("its memo is larger than itself")
        if operation.name.startswith("EXT"):
            raise DataError("is a pickle that names an extension code, which could run code")
        if isinstance(argument, bytes | bytearray) and len(argument) > 0 and end is not None:
            payloads.append((end - len(argument), end))
    return payloads


def _learn(blob: bytes, value: Any, payloads: list[tuple[int, int]]) -> _Template | None:
    leaves = flatten(value)
    if not leaves or len(leaves) != len(payloads) or nest(map_leaves(id, leaves)) != map_leaves(id, value):
        return None
    frame, found, position = [], [], 0
    for (key, leaf), (start, stop) in zip(leaves.items(), payloads, strict=True):
        if not isinstance(leaf, np.ndarray | np.generic) or leaf.dtype.kind not in "biuf":
            return None
        if not leaf.flags.c_contiguous or leaf.tobytes() != blob[start:stop]:
            return None
        frame.append((position, blob[position:start]))
        found.append((key, start, stop, leaf.dtype, leaf.shape))
        position = stop
    return _Template((*frame, (position, blob[position:])), tuple(found))


class _Dtype:
    """Stands in for a NumPy dtype, whose own `__setstate__` trusts its input."""

    def __init__(self, code: str, *_: Any) -> None:
        self.value = np.dtype(code)
        if self.value.kind not in "biufUSO":
            raise DataError(f"is a pickle of unsupported {self.value} values")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.value = self.value.newbyteorder(state[1])


class _Array:
    """Stands in for an array until the pickle is fully read."""

    def __init__(self, data: Any = None, dtype: Any = None, shape: Any = (), order: Any = "C") -> None:
        self.parts = (data, dtype, shape, order)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, data = state[-4:]
        self.parts = (data, dtype, shape, "F" if fortran else "C")


def _scalar(dtype: _Dtype, data: bytes) -> Any:
    return np.frombuffer(data, dtype.value)[0]


_ALLOWED: dict[tuple[str, str], Callable[..., Any]] = {
    ("numpy", "dtype"): _Dtype,
    ("numpy", "ndarray"): lambda: None,
    ("numpy.core.numeric", "_frombuffer"): _Array,
    ("numpy.core.multiarray", "_reconstruct"): lambda *_: _Array(),
    ("numpy.core.multiarray", "scalar"): _scalar,
    ("ray.cloudpickle.cloudpickle_fast", "_numpy_frombuffer"): _Array,
    ("collections", "OrderedDict"): OrderedDict,
    ("_codecs", "encode"): lambda text, _: str.encode(text, "latin-1"),
}


class _AllowListUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed = _ALLOWED.get((module.replace("numpy._core", "numpy.core"), name))
        if allowed is None:
            raise DataError(
                f"is a pickle that names {module}.{name}. Only arrays and plain containers are decoded, "
                "since anything else could run code. To leave the column out, list it in `exclude`."
            )
        # A new object each time, so that a pickle can't set attributes on ours.
        return functools.partial(allowed)


class _Resolver:
    """Builds the real arrays. Its budget stops a pickle that refers to one value a billion times."""

    def __init__(self, pickled_bytes: int) -> None:
        self._budget = 64 * pickled_bytes

    def resolve(self, value: Any) -> Any:
        self._spend(8)
        if isinstance(value, _Array):
            return self._array(*value.parts)
        if isinstance(value, dict):
            return {self._plain(key): self.resolve(item) for key, item in dict.items(value)}
        if isinstance(value, list | tuple):
            return type(value)(map(self.resolve, value))
        return self._plain(value)

    def _plain(self, value: Any) -> Any:
        if value is not None and not isinstance(value, int | float | str | bytes | np.generic):
            raise DataError(f"is a pickle that holds a {brief(type(value).__name__)}, not an array")
        return value

    def _array(self, data: Any, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> Array:
        self._spend(len(data))
        if dtype.value.kind == "O":
            values = np.fromiter(map(self.resolve, data), object, len(data))
        else:
            values = np.frombuffer(data, dtype.value)
        return values.reshape(shape, order=order)

    def _spend(self, cost: int) -> None:
        self._budget -= cost
        if self._budget < 0:
            raise ValueError("it expands to far more than its own size")
