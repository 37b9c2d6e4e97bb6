"""When and how rlfeed uses Ray. Nothing here imports it unless it is needed."""

from __future__ import annotations

import atexit
import os
import secrets
import shutil
import site
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlfeed.config import Config
from rlfeed.errors import StorageError
from rlfeed.ingest.runners import LocalRunner, Runner
from rlfeed.sources.relay import current_node

BOOTSTRAP_FILE = "ray_bootstrap_config.yaml"
"""Without this in the home folder, Ray asks cloud metadata addresses where it runs, even with usage reports off."""


def choose_runner(config: Config) -> Runner:
    """Ray's tasks if this is a connected driver with a CPU to spare. A worker that waited for tasks could hang."""
    if current_node() is not None:
        import ray

        is_driver = ray.get_runtime_context().worker.mode == ray.SCRIPT_MODE
        if is_driver and ray.available_resources().get("CPU", 0) >= config.num_cpus_per_read_task:
            from rlfeed.cluster.runner import RayRunner

            return RayRunner(config)
    return LocalRunner(config.parallelism)


def is_dataset(value: Any) -> bool:
    data = sys.modules.get("ray.data")
    return data is not None and isinstance(value, data.Dataset)


def connect(address: str | None = None) -> None:
    """Join the given or configured cluster. With none, start one that only this machine can reach."""
    if current_node() is not None:
        return
    import ray

    if address or os.environ.get("RAY_ADDRESS"):
        try:
            ray.init(address=address, logging_level="warning")
        except (ConnectionError, ValueError) as error:
            raise StorageError(f"Can't connect to Ray at {address or 'RAY_ADDRESS'}: {error}") from None
    else:
        start_local()


def start_local(**options: Any) -> None:
    """Start Ray on loopback, with no dashboard, no usage reports and no calls to cloud metadata addresses."""
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray
    from ray._private import ray_constants

    # Ray reads the variable when it is imported, which the user may have done already.
    ray_constants.ENABLE_RAY_CLUSTER = False
    options = {"address": "local", "include_dashboard": False, "logging_level": "warning"} | options
    if (Path.home() / BOOTSTRAP_FILE).exists():
        ray.init(**options)
        return
    # Ray's own processes get a home with that file in it, and its workers get the real one back.
    home = str(Path.home())
    with environment(HOME=stand_in_home(), PYTHONUSERBASE=site.getuserbase()):
        ray.init(runtime_env={"env_vars": {"HOME": home}}, **options)


def stand_in_home() -> str:
    """A temporary folder with BOOTSTRAP_FILE.

    Ray looks for its access token in the home folder and then remembers it, so the token moves to the environment.
    """
    if not {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
        saved = Path.home() / ".ray/auth_token"
        os.environ["RAY_AUTH_TOKEN"] = saved.read_text().strip() if saved.exists() else secrets.token_hex(32)
    folder = tempfile.mkdtemp(prefix="rlfeed-home-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    Path(folder, BOOTSTRAP_FILE).write_text("{}\n")
    return folder


@contextmanager
def environment(**variables: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
