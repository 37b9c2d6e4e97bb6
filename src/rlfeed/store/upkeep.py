"""Checking a store, and removing what no version needs."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass

from rlfeed import arrow
from rlfeed.errors import MissingPathError, StoreError
from rlfeed.store.fetch import Fetcher
from rlfeed.store.folder import Folder
from rlfeed.store.leases import EXPIRY_SECONDS, Lease
from rlfeed.store.manifest import FileEntry, Manifest, manifest_name


@dataclass(frozen=True)
class Collected:
    versions: list[int]
    files: list[str]
    writers: int


def damaged_files(fetcher: Fetcher, files: list[FileEntry]) -> list[StoreError]:
    """Reads each file from the store itself, never from the cache."""

    def fault(file: FileEntry) -> StoreError | None:
        place = fetcher.folder.place / file.path
        try:
            with place.guard():
                fetcher.check(file, arrow.map_file(place.path) if place.is_local else place.read())
        except MissingPathError:
            return StoreError("is missing", place.name)
        except StoreError as error:
            return error
        return None

    with ThreadPoolExecutor(4) as pool:
        return [error for error in pool.map(fault, files) if error]


def collect(folder: Folder, keep_seconds: float, dry_run: bool = False) -> Collected:
    """Remove abandoned files, and the versions that were superseded more than `keep_seconds` ago."""
    # The order matters. A file that is listed first and whose writer then holds no lease is either
    # abandoned, or named by a manifest that is listed last.
    lease = Lease(folder, "collector")
    with nullcontext() if dry_run else lease:
        files = folder.own_files()
        others = lease.others()
        writers = [facts for facts in others.values() if facts["role"] == "writer"]
        manifests = _manifests(folder)
        cutoff = min([time.time() - keep_seconds, *(facts["started"] - EXPIRY_SECONDS for facts in writers)])
        expired = 0
        while expired < len(manifests) - 1 and manifests[expired + 1].created <= cutoff:
            expired += 1
        doomed = {file.path for manifest in manifests[:expired] for file in manifest.files} if writers else set(files)
        doomed -= {file.path for manifest in manifests[expired:] for file in manifest.files}
        doomed &= set(files) - {lease.name, *others}
        versions = [manifest.version for manifest in manifests[:expired]]
        if not dry_run:
            folder.delete([*map(manifest_name, versions), *sorted(doomed)])
    return Collected(versions, sorted(doomed), len(writers))


def _manifests(folder: Folder) -> list[Manifest]:
    manifests = []
    for version in folder.versions():
        with suppress(MissingPathError):  # another collector was quicker
            manifests.append(folder.manifest(version))
    return manifests
