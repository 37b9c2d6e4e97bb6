"""Reads a file from the disk of another Ray node, for workers that don't share it."""

from __future__ import annotations

import sys
from pathlib import Path

from rlfeed.errors import StorageError


def current_node() -> str | None:
    """This process's Ray node, if it is connected. Never imports Ray."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return None
    return str(ray.get_runtime_context().get_node_id())


def read_from_node(node: str, path: str) -> bytes:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    # No CPU is asked for, since the trainer may hold them all.
    task = ray.remote(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False))
    try:
        return bytes(ray.get(task(_read).remote(path)))
    except ray.exceptions.RayError as error:
        raise StorageError(f"{path} is neither here nor to be had from Ray node {node}: {error}") from None


def _read(path: str) -> bytes:
    return Path(path).read_bytes()
