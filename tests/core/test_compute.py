import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from arcray.core.compute import Cluster, Compute, Placement
from arcray.core.errors import UserError


@given(st.lists(st.integers(2, 128), min_size=1, max_size=6), st.integers(1, 64))
def test_workers_always_fit_and_leave_a_whole_cpu_on_each_node(node_cpus, count):
    placement = Cluster(tuple(node_cpus), gpus=0, on_gpu=False).place(count)
    assert placement.cpus > 0
    assert math.ceil(count / len(node_cpus)) * placement.cpus <= min(node_cpus) - 1 + 1e-9


def test_defaults():
    assert Cluster((2,), gpus=0, on_gpu=False).place() == Placement(1, cpus=1, gpus=0, threads=2)
    assert Cluster((16, 64), gpus=8, on_gpu=True).place() == Placement(8, cpus=1, gpus=1, threads=1)


@pytest.mark.parametrize("settings", [{"workers": 0}, {"device": "cuda"}, {"wait": -1}])
def test_impossible_requests(settings):
    with pytest.raises(UserError, match=next(iter(settings))):
        Compute(**settings)
