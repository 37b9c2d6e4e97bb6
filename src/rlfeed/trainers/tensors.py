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
    return map_leaves(lambda leaf: _to_tensor(leaf, device), columns)


def _to_tensor(leaf: Array, device: torch.device | None) -> Any:
    if leaf.dtype == object:
        return leaf.tolist()
    if leaf.dtype == np.float64:
        leaf = leaf.astype(np.float32)
    tensor = torch.from_numpy(leaf.view(np.int64) if leaf.dtype.kind in "Mm" else leaf)
    if device is None or device.type == "cpu":
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
