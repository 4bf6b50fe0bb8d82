"""The settings with which a local Ray would start. `ray.init` is replaced, so nothing starts."""

import os
from pathlib import Path

import pytest

from sharpscape import InputError
from sharpscape.distributed.local_ray import start_local_ray

ray = pytest.importorskip("ray")
ray_constants = pytest.importorskip("ray._private.ray_constants")


def test_start_local_ray_applies_offline_settings_only_during_init(tmp_path, monkeypatch):
    init_calls = []

    def record_init(address, **options):
        init_calls.append((dict(os.environ), ray_constants.ENABLE_RAY_CLUSTER, options))
        os.environ["SET_BY_RAY"] = "1"

    monkeypatch.setattr(ray, "init", record_init)
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    original_environment = dict(os.environ)
    start_local_ray(tmp_path)
    ((environment, is_cluster_enabled, options),) = init_calls
    assert not is_cluster_enabled
    assert (environment["HOME"], environment["RAY_USAGE_STATS_ENABLED"]) == (str(tmp_path), "0")
    assert (tmp_path / "ray_bootstrap_config.yaml").exists()
    assert options["runtime_env"]["env_vars"]["HOME"] == str(Path.home())
    assert ray_constants.ENABLE_RAY_CLUSTER
    assert dict(os.environ) == original_environment


def test_start_local_ray_rejects_ray_without_loopback_constant(tmp_path, monkeypatch):
    monkeypatch.setattr(ray, "init", lambda *arguments, **options: pytest.fail("ray.init was called"))
    monkeypatch.delattr(ray_constants, "ENABLE_RAY_CLUSTER")
    with pytest.raises(InputError, match="cannot be restricted to loopback"):
        start_local_ray(tmp_path)
