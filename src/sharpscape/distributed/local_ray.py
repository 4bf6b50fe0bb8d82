"""Start of a Ray cluster on this machine that contacts nothing beyond loopback.

Everything that relies on private or undocumented behavior of Ray is in this module.
"""

import os
import secrets
import site
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sharpscape.core.errors import InputError

_HOME_VARIABLES = ("HOME", "USERPROFILE")

_AUTH_TOKEN = secrets.token_hex()  # Ray reads it once in each process


def start_local_ray(temporary_home: Path, **init_options: Any) -> None:
    """Call `ray.init` for a new local cluster. `temporary_home` must exist until `ray.shutdown`."""
    import ray

    # Tasks get the real home directory, for caches such as Hugging Face's.
    runtime_env = {"env_vars": dict.fromkeys(_HOME_VARIABLES, str(Path.home()))}
    with _override_environment(prepare_offline_environment(temporary_home)), _restrict_driver_to_loopback():
        ray.init("local", include_dashboard=False, runtime_env=runtime_env, **init_options)


def prepare_offline_environment(home: Path) -> dict[str, str]:
    """Write a file into `home`, and return the variables under which a new Ray contacts no other machine.

    With usage statistics disabled, Ray still queries cloud metadata addresses unless its home directory has
    that file, and `ray start` still posts a report that they are disabled.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}\n", encoding="utf-8")
    return {
        **dict.fromkeys(_HOME_VARIABLES, str(home)),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_AUTH_TOKEN": _AUTH_TOKEN,  # Ray would otherwise store one in its home directory
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "nowhere",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every operating system, this binds Ray to loopback
    }


@contextmanager
def _override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set `variables` for the block. Afterwards, also undo what the block has changed in the environment."""
    original_environment = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - original_environment.keys():
            del os.environ[name]
        os.environ.update(original_environment)


@contextmanager
def _restrict_driver_to_loopback() -> Iterator[None]:
    """Apply RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 to this process, in which Ray read it on import."""
    import ray
    from ray._private import ray_constants

    if not hasattr(ray_constants, "ENABLE_RAY_CLUSTER"):
        raise InputError(
            f"Ray {ray.__version__} cannot be restricted to loopback; install an earlier version, or start "
            "a cluster with `ray start` and pass its address"
        )
    original_value = ray_constants.ENABLE_RAY_CLUSTER
    ray_constants.ENABLE_RAY_CLUSTER = False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = original_value
