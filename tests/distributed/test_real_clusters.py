"""Real Ray clusters, each in a network namespace that has only loopback.

Without a namespace, a fault in the offline settings would reach outside addresses, so these tests skip.
The other tests of this directory use a stub of Ray, and need none.
"""

import json
import os
import signal
import sys
import time
from importlib.util import find_spec

import pandas as pd
import pytest
from helpers import STUDY_TOML, run_study_file, write_study

from tests.reference.cluster import ADDRESS, NetworkNamespace, build_study_command, can_create_namespace
from tests.reference.fault_injection import compute_max_relative_difference
from tests.reference.profiling import use_one_thread

pytestmark = [
    pytest.mark.skipif(not find_spec("ray"), reason="needs the package ray"),
    pytest.mark.skipif(not can_create_namespace(), reason="needs a network namespace to isolate Ray"),
]

RAY_OPTIONS = ("--ray", ADDRESS)
TIMEOUT_SECONDS = 300

# While the file `pause` exists, training waits in its third epoch, and writes a file with its process ID.
PAUSING_NETWORK_SOURCE = """
import os, time
from pathlib import Path
from torch import nn

DIRECTORY = Path(__file__).parent

class PausingNetwork(nn.Sequential):
    step_count = 0

    def forward(self, inputs):
        self.step_count += self.training
        while self.step_count > 10 and (DIRECTORY / "pause").exists():
            (DIRECTORY / f"{os.getpid()}.paused").touch()
            time.sleep(0.05)
        return super().forward(inputs)

def build(classes, frames, bands):
    return PausingNetwork(nn.Flatten(), nn.Linear(frames * bands, 8), nn.Dropout(), nn.Linear(8, classes))
"""


@pytest.fixture(scope="module")
def hidden_directory(tmp_path_factory):
    """A directory whose contents the second worker cannot see."""
    return tmp_path_factory.mktemp("hidden")


@pytest.fixture(scope="module")
def cluster(hidden_directory):
    mount_script = f'mount -t tmpfs none {hidden_directory} && exec "$@"'
    with NetworkNamespace() as namespace:
        namespace.start_head()
        namespace.add_worker()
        namespace.add_worker(["unshare", "--mount", "sh", "-c", mount_script, "sh"])
        yield namespace


def wait_for_paused_workers(directory, driver, ignored_pids=frozenset()):
    """Return the process IDs of the two workers, once both have paused in a training."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while True:
        pids = {int(path.stem) for path in directory.glob("*.paused")} - ignored_pids
        if len(pids) >= 2:
            return pids
        assert driver.poll() is None, driver.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_study_matches_local_results_after_driver_and_worker_are_killed(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "on_ray.py").write_text(PAUSING_NETWORK_SOURCE)
    (tmp_path / "pause").touch()
    study_text = (
        STUDY_TOML.replace("width = 0.05", 'network = "on_ray:build"\nseed = [0, 1]')
        .replace("epochs = 2", "epochs = 8")
        .replace("[0.01, 0.03]", "[0.0001, 0.0003]")
    )
    study_file = write_study(tmp_path, study_text)
    output_directory = tmp_path / "out"
    command = build_study_command(study_file, output_directory, *RAY_OPTIONS)

    driver = cluster.start(*command)
    orphan_pids = wait_for_paused_workers(tmp_path, driver)
    driver.kill()
    driver.communicate()
    assert not (output_directory / "results.csv").exists()
    assert len(list(output_directory.glob("runs/*/checkpoint.safetensors"))) == 2

    driver = cluster.start(*command)
    os.kill(wait_for_paused_workers(tmp_path, driver, orphan_pids).pop(), signal.SIGKILL)
    (tmp_path / "pause").unlink()
    _, stderr = driver.communicate(timeout=TIMEOUT_SECONDS)
    assert driver.returncode == 0, stderr

    with use_one_thread():
        run_study_file(study_file, None, "local")
    assert pd.read_csv(output_directory / "results.csv").sharpness.min() > 0
    assert compute_max_relative_difference(tmp_path / "local", output_directory) < 1e-6


def assert_study_rejects_worker(cluster, study_file, output_directory, expected_message, environment=None):
    driver = cluster.start(*build_study_command(study_file, output_directory, *RAY_OPTIONS), env=environment)
    _, stderr = driver.communicate(timeout=TIMEOUT_SECONDS)
    last_line = stderr.splitlines()[-1]
    assert driver.returncode == 1
    assert last_line.startswith("error: the worker")
    assert expected_message in last_line
    assert not (output_directory / "runs").exists()


def test_study_fails_at_start_when_worker_cannot_see_output_directory(cluster, hidden_directory, tmp_path):
    study_file = write_study(tmp_path)
    assert_study_rejects_worker(cluster, study_file, hidden_directory, f"it cannot see {hidden_directory}")


def test_study_fails_at_start_when_worker_lacks_package(cluster, hidden_directory, tmp_path):
    (hidden_directory / "driver_only.py").touch()
    (tmp_path / "dependent.py").write_text("import driver_only\n" + PAUSING_NETWORK_SOURCE)
    study_file = write_study(tmp_path, STUDY_TOML.replace("width = 0.05", 'network = "dependent:build"'))
    environment = add_python_path(cluster.environment, hidden_directory)
    assert_study_rejects_worker(cluster, study_file, tmp_path / "out", "named 'driver_only'", environment)


def add_python_path(environment, directory):
    paths = filter(None, [str(directory), environment.get("PYTHONPATH")])
    return environment | {"PYTHONPATH": os.pathsep.join(paths)}


# Python imports this at the start of every process, which then logs its script and each address that it uses.
SITECUSTOMIZE_SOURCE = """
import sys
from pathlib import Path

def append_line(text):
    with Path(__file__).with_name("addresses").open("a") as file:
        print(text, file=file)

def log_address(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        append_line(arguments[1][0])
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        append_line(arguments[0])

script_index = 2 if sys.orig_argv[1] == "-u" else 1
append_line(Path(sys.orig_argv[script_index]).name)
sys.addaudithook(log_address)
"""

# The hook makes the workers, and not the driver, run out of memory.
MEASUREMENT_SOURCE = """
import json, os, sharpscape, torch
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 3))
data = torch.randn(300, 8), torch.randint(3, (300,))
driver_pid = os.getpid()

def limit_batch_size(_, inputs):
    if os.getpid() != driver_pid and len(inputs[0]) > 60:
        raise torch.OutOfMemoryError("CUDA out of memory")

def compute_root_mean(output, target):
    return (10 * torch.nn.functional.cross_entropy(output, target, reduction="none")).square().mean().sqrt()

def measure_model(**options):
    result = sharpscape.sharpness(model, data, planes=2, batch_size=64, **options)
    coupled = sharpscape.landscape(model, data, points=5, batch_size=50, loss=compute_root_mean, **options)
    assert coupled.execution.fixed_batches
    return {"execution": result.to_dict()["execution"], "values": [result.value, *coupled.loss.ravel()]}

model.register_forward_pre_hook(limit_batch_size)
with sharpscape.cluster("local") as cluster:
    print(json.dumps({"ray": measure_model(cluster=cluster), "sequential": measure_model()}))
"""


@pytest.fixture(scope="module")
def local_ray_directory(tmp_path_factory):
    """The home directory, the logged addresses and the results of a script that uses `cluster("local")`."""
    directory = tmp_path_factory.mktemp("local_ray")
    (directory / "sitecustomize.py").write_text(SITECUSTOMIZE_SOURCE)
    (directory / "home").mkdir()
    with NetworkNamespace() as namespace:
        # Without the namespace's offline settings, since `cluster` must apply them itself.
        environment = add_python_path(dict(os.environ), directory) | {
            "HOME": str(directory / "home"),
            "RAY_TMPDIR": namespace.environment["RAY_TMPDIR"],
        }
        output = namespace.run(sys.executable, "-c", MEASUREMENT_SOURCE, env=environment)
    (directory / "results.json").write_text(output)
    return directory


@pytest.fixture(scope="module")
def local_ray_results(local_ray_directory):
    return json.loads((local_ray_directory / "results.json").read_text())


def test_local_cluster_matches_sequential_engine(local_ray_results):
    assert "Ray workers" in local_ray_results["ray"]["execution"]["device"]
    expected = local_ray_results["sequential"]["values"]
    assert local_ray_results["ray"]["values"] == pytest.approx(expected, rel=1e-5)


def test_local_cluster_records_fallback_of_workers(local_ray_results):
    (fallback,) = local_ray_results["ray"]["execution"]["fallbacks"]
    assert fallback["action"] == "The batch size was reduced from 64 to 32"
    assert local_ray_results["sequential"]["execution"]["fallbacks"] == []


def test_local_cluster_contacts_only_loopback(local_ray_directory):
    logged_names = set((local_ray_directory / "addresses").read_text().split())
    assert "dashboard.py" in logged_names  # the process that would query the metadata addresses
    addresses = {name for name in logged_names if not name.endswith(".py")} - {"-c", "None"}
    assert addresses <= {"127.0.0.1", "::1", "localhost", os.uname().nodename}


def test_local_cluster_leaves_no_files_in_home_directory(local_ray_directory):
    assert not list((local_ray_directory / "home").glob("*ray*"))
