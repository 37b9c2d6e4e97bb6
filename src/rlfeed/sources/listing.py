"""Finds the files that a config's paths name, in natural order."""

from __future__ import annotations

import glob
import os
import posixpath
import re
import stat
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from rlfeed.config import Config, Limits
from rlfeed.errors import DataError, MissingPathError, Report, StorageError, fail
from rlfeed.sources.files import SourceFile, check_unpacked_size, open_archive
from rlfeed.sources.places import Place, redact

_MARKER = re.compile(
    r"(^|/)(\.[^/.][^/]*|__MACOSX|__pycache__|_temporary|_delta_log)(/|$)"
    r"|(^|/)(_[^./]*|Thumbs\.db|desktop\.ini|[^/]*\$folder\$|[^/]*\.crc)$"
)
_PARTITION = re.compile(r"/(\w[\w.]*)=([^/=]+)(?=/)")
_DIGITS = re.compile(r"(\d+)")
_REMOTE_STAMPS = ("ETag", "etag", "generation", "md5Hash", "LastModified", "last_modified", "mtime", "created")


@dataclass(frozen=True)
class Listing:
    """The files under one path. `named` is true if the path is the file itself."""

    path: str
    files: list[SourceFile]
    rank: int
    named: bool


def natural_key(name: str) -> list[Any]:
    """Sorts part-2 before part-10."""
    parts: list[Any] = _DIGITS.split(name)
    parts[1::2] = map(int, parts[1::2])
    return [parts, name]


def is_marker(relative_path: str) -> bool:
    return _MARKER.search(relative_path) is not None


def candidates(path: str, config: Config) -> list[Place]:
    """Where a path may be, in the order of looking."""
    path = os.path.expanduser(path)
    if "://" in path or os.path.isabs(path):
        return [Place.of(path, config.storage_options)]
    folders = dict.fromkeys(config.search_folders)
    return [Place.of(posixpath.join(folder, path), config.storage_options) for folder in folders]


def list_files(config: Config, report: Report = fail) -> list[Listing]:
    """A listing a path, with zip archives opened. Raises MissingPathError."""
    # Paths keep their given order, but for those that differ only in numbers: a shell sorts those as text.
    ranks: dict[str, int] = {}
    return [
        _list_path(path, ranks.setdefault(_DIGITS.sub("0", path), len(ranks)), config, report) for path in config.paths
    ]


def _list_path(path: str, rank: int, config: Config, report: Report) -> Listing:
    places = candidates(path, config)
    for place in places:
        with place.guard():
            files = _find_local(place, path, report) if place.is_local else _find_remote(place)
        if files is not None:
            named = [file.place.path for file in files] == [place.path] and not _is_archive(files[0])
            opened: list[SourceFile] = []
            for file in files:
                try:
                    opened += (_partitioned(member, place) for member in _members(file, config.limits))
                except DataError as error:
                    report(error)
            return Listing(place.name, sorted(opened, key=lambda file: natural_key(file.name)), rank, named)
    tried = " or ".join(place.name for place in places)
    report(MissingPathError(f"{redact(path)}: no such file or folder (looked for {tried})."))
    return Listing(places[0].name, [], rank, False)


def _find_local(place: Place, given: str, report: Report) -> list[SourceFile] | None:
    if os.path.exists(place.path):
        return _walk([place.path], report)
    # The folder that a relative pattern starts from is no pattern, whatever its name holds.
    pattern = os.path.normpath(os.path.expanduser(given))
    start = place.path.removesuffix(pattern) if place.path.endswith(pattern) else ""
    matches = glob.glob(glob.escape(start) + place.path[len(start) :], recursive=True)
    files = _walk([match for match in matches if not is_marker(_past_fixed_part(match, place.path))], report)
    return list({file.place.path: file for file in files}.values()) if matches else None


def _walk(paths: list[str], report: Report) -> list[SourceFile]:
    """Links wait until last, so that a folder is known by its own name rather than as `latest`."""
    pending, seen, files = deque(sorted(paths, key=os.path.islink)), set[tuple[int, int]](), []
    while pending:
        try:
            info = os.stat(path := pending.popleft())
            if stat.S_ISREG(info.st_mode):
                files.append(SourceFile(Place(path), info.st_size, f"{info.st_mtime_ns}:{info.st_ctime_ns}"))
            elif stat.S_ISDIR(info.st_mode) and (info.st_dev, info.st_ino) not in seen:
                seen.add((info.st_dev, info.st_ino))
                for entry in sorted(os.scandir(path), key=attrgetter("name")):
                    if not is_marker(entry.name + "/" if entry.is_dir() else entry.name):
                        (pending.append if entry.is_symlink() else pending.appendleft)(entry.path)
        except FileNotFoundError:  # unless it is a link, it was removed since the folder was listed
            if os.path.islink(path):
                report(MissingPathError(f"{path} is a link to nothing."))
        except PermissionError:
            report(StorageError(f"{path} may not be read by this user."))
    return files


def aliases(files: Iterable[SourceFile]) -> set[str]:
    """The names of local files that are among these under another name too, with fewer links on its way."""
    alike: dict[tuple[int, str], list[SourceFile]] = {}
    for file in files:
        if file.place.is_local:
            alike.setdefault((file.size, file.stamp), []).append(file)
    names: dict[tuple[str, str | None], list[SourceFile]] = {}
    for file in chain.from_iterable(group for group in alike.values() if len(group) > 1):
        names.setdefault((os.path.realpath(file.place.path), file.member), []).append(file)
    return {file.name for group in names.values() if len(group) > 1 for file in sorted(group, key=_links_to)[1:]}


def _links_to(file: SourceFile) -> int:
    path = Path(file.place.path)
    return sum(map(os.path.islink, (path, *path.parents)))


def _find_remote(place: Place) -> list[SourceFile] | None:
    fs = place.fs
    try:
        matches = {place.path: fs.info(place.path)}
    except FileNotFoundError:
        matches = fs.glob(place.path, detail=True) if glob.has_magic(place.path) else {}
    infos: dict[str, Mapping[str, Any]] = {}
    for path, info in matches.items():
        infos |= fs.find(path, detail=True) if info["type"] == "directory" else {path: info}
    files = [
        SourceFile(replace(place, path=path), int(info["size"]), _remote_stamp(info))
        for path, info in infos.items()
        if not path.endswith("/") and not is_marker(_past_fixed_part(path, place.path))
    ]
    return files if matches else None


def _remote_stamp(info: Mapping[str, Any]) -> str:
    stamp = next((str(info[key]) for key in _REMOTE_STAMPS if info.get(key)), None)
    # Without any sign of change, a file must count as changed every time.
    return os.urandom(8).hex() if stamp is None else stamp.strip('"').replace(":", "-")


def _past_fixed_part(path: str, pattern: str) -> str:
    """What a search added to the path that the user wrote. Only that can make a file a marker."""
    return path[len(posixpath.commonprefix([path + "/", pattern + "/"]).rpartition("/")[0]) :]


def _partitioned(file: SourceFile, given: Place) -> SourceFile:
    pairs = _PARTITION.findall(_past_fixed_part(file.name, given.name)) if "=" in file.name else ()
    return replace(file, partition=tuple((key, unquote(value)) for key, value in pairs)) if pairs else file


def _is_archive(file: SourceFile) -> bool:
    return file.name.lower().endswith(".zip")


def _members(file: SourceFile, limits: Limits) -> list[SourceFile]:
    if not _is_archive(file):
        return [replace(file, limits=limits)]
    archive = open_archive(file.place, file.stamp)
    entries = [entry for entry in archive.infolist() if not entry.is_dir() and not is_marker(entry.filename)]
    check_unpacked_size(file.name, sum(entry.file_size for entry in entries), file.size, limits)
    members: dict[str, SourceFile] = {}
    for entry in entries:
        if stat.S_ISLNK(entry.external_attr >> 16):
            continue
        member = SourceFile(file.place, entry.file_size, f"crc{entry.CRC}", entry.filename, file.stamp, limits=limits)
        if entry.filename in members or _is_archive(member):
            fault = "is in the archive twice" if entry.filename in members else "is an archive in an archive"
            raise DataError(f"{fault}. Unpack {file.name} first.", member.name)
        members[entry.filename] = member
    return list(members.values())
