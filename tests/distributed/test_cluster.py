"""`Cluster` on a stub of Ray. test_real_clusters.py starts Ray itself."""

import errno

import pytest

import sharpscape
from sharpscape.core.fallbacks import report_fallback
from sharpscape.distributed.cluster import Cluster


@pytest.mark.parametrize(
    ("cpus", "gpus", "expected"),
    [
        (None, None, "Ray, 2 at a time with 8 CPUs and 1 GPU each"),
        (None, 0.5, "Ray, 4 at a time with 4 CPUs and 0.5 GPU each"),
        (None, 0, "Ray, 20 at a time with 1 CPU each"),
        (8, 0, "Ray, 2 at a time with 8 CPUs each"),
    ],
)
def test_cluster_divides_nodes_into_workers(stub_ray, cpus, gpus, expected):
    stub_ray.node_resources = [{"CPU": 16, "GPU": 2}, {"CPU": 4}, {}]
    assert str(Cluster(cpus, gpus)) == expected


def test_cluster_rejects_resources_that_no_node_has(stub_ray):
    with pytest.raises(sharpscape.InputError, match="no node of the cluster has 4 CPUs"):
        Cluster(4, None)


@pytest.mark.parametrize(("name", "value"), [("cpus", 0), ("cpus", 1.5), ("gpus", -1)])
def test_cluster_rejects_invalid_resources_before_connecting(stub_ray, name, value):
    with pytest.raises(sharpscape.InputError, match=f"{name} must be"), sharpscape.cluster(**{name: value}):
        pass


def test_map_tasks_returns_error_of_failed_task(stub_ray):
    results = sorted(Cluster(None, None).map_tasks(lambda item, shared: shared // item, [2, 0, 3], 12))
    assert [result.value for result in results] == [6, None, 4]
    assert [result.error is None for result in results] == [True, False, True]


def test_map_tasks_raises_when_disk_is_full(stub_ray):
    def write_file(item, shared):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match="No space left"):
        list(Cluster(None, None).map_tasks(write_file, [0], None))


@pytest.mark.expects_fallback("fusion")
def test_map_tasks_logs_fallback_of_task_once(stub_ray, caplog):
    list(
        Cluster(None, None).map_tasks(lambda item, _: report_fallback("fusion", "action", item), ["cause"], 0)
    )
    assert caplog.messages == ["action (cause)"]
