"""HDF5 and npz files as named arrays that are read a slice at a time, and the formats' base for them."""

from __future__ import annotations

import functools
import math
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any, ClassVar

import numpy as np

from rlfeed.batch import Array, Key
from rlfeed.errors import DataError, Error, require
from rlfeed.formats.base import Format, Fragment, Reading, Split
from rlfeed.formats.cells import check_depth
from rlfeed.formats.roles import USUAL_NAMES
from rlfeed.sources.files import SourceFile, check_unpacked_size

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
HDF5_SUFFIXES = (".hdf5", ".h5", ".hdf")


class Group:
    """Named arrays and further groups. Nothing is read until an array is sliced."""

    names: list[str]

    def __getitem__(self, name: str) -> Any:
        raise NotImplementedError

    def attribute(self, name: str) -> Any:
        """One of the group's own HDF5 attributes, or None."""

    def has(self, *names: str) -> bool:
        return all(name in self.names for name in names)

    def has_actions(self) -> bool:
        return any(map(self.has, USUAL_NAMES["actions"]))

    def leaves(self, prefix: Key = (), but: tuple[str, ...] = ()) -> dict[Key, Any]:
        check_depth(prefix)
        found: dict[Key, Any] = {}
        for name in self.names:
            if name not in but:
                child = self[name]
                found |= child.leaves((*prefix, name)) if isinstance(child, Group) else {(*prefix, name): child}
        return found


class ArrayFormat(Format):
    """A layout of arrays in an HDF5 or npz file. Subclasses write `matches` and `fragments`."""

    suffixes: ClassVar[tuple[str, ...]] = (*HDF5_SUFFIXES, ".npz")

    def matches(self, root: Group) -> bool:
        raise NotImplementedError

    def fragments(self, root: Group, split: Split, reading: Reading) -> Iterator[Fragment]:
        raise NotImplementedError

    def prepare(self, files: Sequence[SourceFile]) -> None:
        if files[0].suffix in HDF5_SUFFIXES:
            require("h5py", "hdf5")

    def parts(self, file: SourceFile, split_bytes: int) -> int:
        is_local_hdf5 = file.place.is_local and file.head(8) == HDF5_MAGIC
        return math.ceil(file.size / split_bytes) if is_local_hdf5 else 1

    def read(self, split: Split, reading: Reading) -> Iterator[Fragment]:
        reading.unit = "episode"
        with open_arrays(split.file, reading) as root:
            yield from self.fragments(root, split, reading)


@contextmanager
def open_arrays(file: SourceFile, reading: Reading) -> Iterator[Group]:
    is_npz = file.head(2) == b"PK"
    try:
        with file.random_access() as source:
            if is_npz:
                with zipfile.ZipFile(source) as archive:
                    yield _NpzGroup(archive, file, reading)
            else:
                h5py = require("h5py", "hdf5")
                with h5py.File(source, "r", locking=False) as handle:
                    yield _Hdf5Group(h5py, h5py.h5g.open(handle.id, b"/"), file)
    except Error:
        raise
    except KeyError as error:
        raise DataError(f"lacks {error}, which this format needs", file.name) from None
    except (OSError, ValueError, TypeError, RuntimeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"is not a readable {'npz' if is_npz else 'HDF5'} file: {error}", file.name) from None


def _check_size(name: str, shape: tuple[int, ...], dtype: np.dtype[Any], file: SourceFile) -> None:
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    if row_bytes > file.limits.array_bytes:
        raise DataError(f"declares rows of {row_bytes:,} bytes in {name!r}, past `limits.array_bytes`", file.name)
    check_unpacked_size(file.name, math.prod(shape) * dtype.itemsize, file.size, file.limits)


class _Hdf5Group(Group):
    """Uses h5py's low-level calls: on short episodes, its usual objects cost more than the reading."""

    def __init__(self, h5py: Any, handle: Any, file: SourceFile) -> None:
        self._h5py, self._handle, self._file = h5py, handle, file
        links: dict[bytes, int] = {}
        handle.links.iterate(lambda name, link: links.__setitem__(name, link.type), info=True)
        self.names = [name.decode() for name in links]
        if h5py.h5l.TYPE_EXTERNAL in links.values():
            raise self._reaches_out(self.names[list(links.values()).index(h5py.h5l.TYPE_EXTERNAL)])

    def __getitem__(self, name: str) -> Any:
        handle = self._h5py.h5o.open(self._handle, name.encode())
        if isinstance(handle, self._h5py.h5g.GroupID):
            return _Hdf5Group(self._h5py, handle, self._file)
        layout = handle.get_create_plist()
        if layout.get_external_count() or layout.get_layout() == self._h5py.h5d.VIRTUAL:
            raise self._reaches_out(name)
        array = _Hdf5Array(self._h5py, handle)
        _check_size(name, array.shape, array.dtype, self._file)
        return array

    def attribute(self, name: str) -> Any:
        exists = self._h5py.h5a.exists(self._handle, name.encode())
        return self._h5py.Group(self._handle).attrs[name] if exists else None

    def _reaches_out(self, name: str) -> DataError:
        cause = f"{name!r} refers to another file, which is never followed. Merge the files with `h5repack --merge`."
        return DataError(cause, self._file.name)


class _Hdf5Array:
    def __init__(self, h5py: Any, handle: Any) -> None:
        self._h5py, self._handle = h5py, handle
        self.shape: tuple[int, ...] = handle.shape or ()
        self.dtype: np.dtype[Any] = handle.dtype

    def __getitem__(self, rows: Any) -> Any:
        if self.dtype.kind in "biuf" and self.shape and rows.indices(self.shape[0])[:2] == (0, self.shape[0]):
            values = np.empty(self.shape, self.dtype)
            self._handle.read(self._h5py.h5s.ALL, self._h5py.h5s.ALL, values)
            return values
        return self._dataset[rows]

    @functools.cached_property
    def _dataset(self) -> Any:
        dataset = self._h5py.Dataset(self._handle, readonly=True)
        return dataset.asstr() if self._h5py.check_string_dtype(self.dtype) else dataset


class _NpzGroup(Group):
    def __init__(self, archive: zipfile.ZipFile, file: SourceFile, reading: Reading) -> None:
        self._arrays: dict[str, _NpzArray] = {}
        for member in archive.namelist():
            name = member.removesuffix(".npy")
            array = _NpzArray(archive.open(member))
            _check_size(name, array.shape, array.dtype, file)
            if not array.dtype.hasobject:
                self._arrays[name] = array
            elif name in _NEEDED:
                raise DataError(f"{name!r} is an array of pickled objects, which could run code", file.name)
            else:
                reading.notes.add(f"Column {name!r} is left out: it is an array of pickled objects.")
        self.names = list(self._arrays)

    def __getitem__(self, name: str) -> Any:
        return self._arrays[name]


_NEEDED = {"obs", "observation", "observations", "acts", "action", "actions", "rews", "reward", "rewards"}


class _NpzArray:
    """Keeps the last rows that it read, since going back in a compressed stream means starting over."""

    def __init__(self, stream: IO[bytes]) -> None:
        npy = np.lib.format
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        self.shape, self._fortran, self.dtype = read_header(stream)
        self._stream, self._offset = stream, stream.tell()
        self._first, self._kept = 0, b""

    def __getitem__(self, rows: Any) -> Any:
        if self._fortran or not self.shape:
            whole = self._read(0, math.prod(self.shape) * self.dtype.itemsize)
            return whole.reshape(self.shape, order="F")[rows]
        start, stop, _ = rows.indices(self.shape[0])
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        return self._read(start * row_bytes, stop * row_bytes).reshape(stop - start, *self.shape[1:])

    def _read(self, start: int, stop: int) -> Array:
        if not self._first <= start <= self._first + len(self._kept):
            self._stream.seek(self._offset + start)
            self._first, self._kept = start, b""
        kept = self._kept[start - self._first :]
        self._first, self._kept = start, kept + self._stream.read(max(0, stop - start - len(kept)))
        return np.frombuffer(self._kept, self.dtype, (stop - start) // self.dtype.itemsize)
