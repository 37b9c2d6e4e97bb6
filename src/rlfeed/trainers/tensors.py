"""Arrays -> tensors."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from rlfeed.batch import Array, map_leaves
from rlfeed.errors import require

if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", "torch")


def to_tensors(columns: Any, device: torch.device | None = None) -> Any:
    """On the CPU each tensor shares its array's memory, but float64 is cast to float32. Objects stay in lists."""
    tensors = map_leaves(_to_tensor, columns)
    return tensors if device is None or device.type == "cpu" else map_leaves(lambda leaf: _moved(leaf, device), tensors)


def _to_tensor(leaf: Array) -> Any:
    code = leaf.dtype.char
    if code == "O":
        return leaf.tolist()
    return torch.from_numpy(leaf.astype(np.float32) if code == "d" else leaf.view(np.int64) if code in "Mm" else leaf)


def _moved(tensor: Any, device: torch.device) -> Any:
    if isinstance(tensor, list):
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
