import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from arcray.core.compute import TRIAL_CPUS, Cluster, Compute, Placement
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


@given(
    st.lists(st.integers(2, 128), min_size=1, max_size=6),
    st.integers(0, 16),
    st.integers(1, 4),
    st.none() | st.integers(1, 256),
    st.booleans(),
)
def test_trials_always_fit_and_leave_a_whole_cpu_on_each_node(node_cpus, gpus, workers, concurrent, cached):
    whole = Cluster(tuple(node_cpus), gpus, on_gpu=gpus >= workers, workers=workers)
    each = whole.for_trials(1000, concurrent, cached=cached)
    placement, everyone = each.place(), each.trials * workers
    reserved = math.ceil(everyone / len(node_cpus)) * placement.cpus + each.trials * TRIAL_CPUS
    assert placement.cpus > 0 and reserved <= min(node_cpus) - 1 + 1e-9
    assert everyone * placement.gpus <= gpus + 1e-9
    assert not (whole.on_gpu and workers > 1) or placement.gpus == 1


def test_light_trials_share_a_gpu_or_a_laptop():
    def plan(cluster, *, cached, most=30, concurrent=None):
        each = cluster.for_trials(most, concurrent, cached=cached)
        return each.trials, each.place().gpus, each.place().threads

    laptop, server = Cluster((2,), gpus=0, on_gpu=False), Cluster((32,), gpus=2, on_gpu=True)
    assert [plan(laptop, cached=True), plan(laptop, cached=False)] == [(2, 0, 1), (1, 0, 2)]
    assert [plan(server, cached=True), plan(server, cached=False)] == [(8, 0.25, 1), (2, 1, 1)]
    assert [plan(server, cached=True, most=2), plan(server, cached=False, concurrent=4)] == [(2, 1, 1), (4, 0.5, 1)]


@pytest.mark.parametrize(("nodes", "workers"), [((2, 2), None), ((6, 4), None), ((4, 4), 4), ((8,) * 100, None)])
def test_movable_workers_leave_a_cpu_free_even_on_one_node(nodes, workers):
    cluster = Cluster(nodes, 0, False, workers)
    placed = cluster.place_movable()
    assert 0 < placed.count * placed.cpus <= min(nodes) - 1
    assert (placed.count, placed.threads) == (cluster.place().count, cluster.place().threads)
