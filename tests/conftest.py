import os

import pytest
from hypothesis import HealthCheck, settings

from rlfeed.testing import local_ray, loopback
from tests.support import LONG, s3

settings.register_profile(
    "rlfeed",
    max_examples=400 if LONG else 40,
    deadline=None,
    derandomize=not LONG,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("rlfeed")


def pytest_configure(config):
    config.addinivalue_line("markers", "s3: needs the S3 server")


def pytest_collection_modifyitems(items):
    for item in items:
        if "bucket" in item.fixturenames:
            item.add_marker("s3")


@pytest.fixture(scope="session", autouse=True)
def _on_this_machine_only(tmp_path_factory):
    os.environ["RLFEED_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    with loopback():
        yield


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("RLFEED_CACHE_DIR", str(folder))
    return folder


@pytest.fixture(scope="module")
def ray():
    with local_ray(2):
        import ray.data

        ray.data.DataContext.get_current().enable_progress_bars = False
        yield ray


@pytest.fixture(scope="session")
def endpoint():
    with s3.server() as url:
        yield url


@pytest.fixture
def bucket(endpoint):
    return s3.Bucket(endpoint)
