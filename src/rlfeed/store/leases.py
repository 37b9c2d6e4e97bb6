"""Leases: small files by which writers and the garbage collector know of each other. They lock nothing."""

from __future__ import annotations

import json
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from typing import Any

from rlfeed.errors import MissingPathError, StorageError
from rlfeed.store.folder import Folder

EXPIRY_SECONDS = 300
_RENEWAL_SECONDS = 30


class Lease:
    """Held, and renewed in the background, inside a `with` block."""

    def __init__(self, folder: Folder, role: str) -> None:
        self.folder, self.name = folder, f"work/{uuid.uuid4().hex}.lease"
        self._facts = {"role": role, "machine": _machine(), "pid": os.getpid(), "started": time.time()}
        self._ended = threading.Event()
        self._renewer = threading.Thread(target=self._keep, daemon=True)

    def __enter__(self) -> Lease:
        try:
            self._renew()
        except MissingPathError:  # a collector took the draft for a dead writer's
            try:
                self._renew()
            except MissingPathError:
                raise MissingPathError(f"{self.folder.place.name} can't be written: is its bucket there?") from None
        self._renewer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._renewer.join()
        with suppress(StorageError):  # it expires by itself
            self.folder.delete([self.name])

    def others(self) -> dict[str, dict[str, Any]]:
        """The other live leases, by name."""
        live = {}
        for name in self.folder.names("work"):
            if name.endswith(".lease") and name != self.name:
                with suppress(MissingPathError, ValueError):
                    if _is_live(facts := json.loads((self.folder.place / name).read())):
                        live[name] = facts
        return live

    def _keep(self) -> None:
        while not self._ended.wait(_RENEWAL_SECONDS):
            with suppress(OSError):  # the commit checks that no file went missing meanwhile
                self._renew()

    def _renew(self) -> None:
        self.folder.put(self.name, json.dumps(self._facts | {"renewed": time.time()}).encode())


def _machine() -> str:
    """The same for processes that can see each other's ids."""
    namespace = "/proc/self/ns/pid"
    return f"{socket.gethostname()}:{os.stat(namespace).st_ino if os.path.exists(namespace) else 0}"


def _is_live(facts: dict[str, Any]) -> bool:
    if facts["machine"] == _machine():
        try:
            os.kill(facts["pid"], 0)
        except ProcessLookupError:
            return False
        except PermissionError:
            pass
    return bool(time.time() - facts["renewed"] < EXPIRY_SECONDS)
