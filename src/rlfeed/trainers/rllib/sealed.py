"""Keeps credentials out of pickles. RLlib and Tune pickle a config both for workers and for checkpoints."""

from __future__ import annotations

import io
import json
import pickle
import secrets
from collections.abc import Sequence
from typing import Any

from ray import cloudpickle
from ray.experimental import internal_kv

_known: dict[str, list[str]] = {}


class Sealed:
    """Pickles `value` with a number in place of each credential, and leaves those in the Ray cluster's memory.

    In another process with another cluster they come back as None, so that the environment's apply.
    """

    def __init__(self, value: Any, credentials: Sequence[str]) -> None:
        self._value, self._token = value, f"rlfeed:{secrets.token_hex(16)}"
        self._pickled: bytes | None = None
        _known[self._token] = list(credentials)

    def open(self) -> Any:
        if self._pickled is not None:
            unpickler, credentials = pickle.Unpickler(io.BytesIO(self._pickled)), dict(enumerate(self._credentials()))
            unpickler.persistent_load = credentials.get  # type: ignore[method-assign]
            self._value, self._pickled = unpickler.load(), None
        return self._value

    def __getstate__(self) -> dict[str, Any]:
        credentials, stream = self._credentials(), io.BytesIO()
        if credentials and internal_kv._internal_kv_initialized():
            internal_kv._internal_kv_put(self._token, json.dumps(credentials))
        if self._pickled is None:
            _Withholding(stream, credentials).dump(self._value)
        return {"_value": None, "_token": self._token, "_pickled": self._pickled or stream.getvalue()}

    def _credentials(self) -> list[str]:
        if self._token not in _known and internal_kv._internal_kv_initialized():
            _known[self._token] = json.loads(internal_kv._internal_kv_get(self._token) or "[]")
        return _known.get(self._token, [])


class _Withholding(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, stream: io.BytesIO, credentials: list[str]) -> None:
        super().__init__(stream)
        self._credentials = credentials

    def persistent_id(self, value: Any) -> int | None:
        return self._credentials.index(value) if type(value) is str and value in self._credentials else None
