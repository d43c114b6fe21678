import os

import pytest
from hypothesis import settings

from arcray.core.compute import Compute

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
os.environ.pop("RAY_ADDRESS", None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """One private Ray for all tests; the jobs' own sessions nest inside it."""
    from arcray.ray_jobs.cluster import session

    with session(Compute(device="cpu"), tmp_path_factory.mktemp("ray") / "ray.log") as running:
        yield running
