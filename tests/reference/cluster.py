"""A real Ray cluster on this machine, in a network namespace that has only a loopback interface."""

import contextlib
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from sharpscape.distributed.local_ray import prepare_offline_environment

HOST = "127.0.0.2"  # for 127.0.0.1, Ray would look for an address that other machines can reach
PORT = 6399
ADDRESS = f"{HOST}:{PORT}"

# Creates the namespace, prints "up", and keeps the namespace alive until its standard input is closed.
_HOLDER_SCRIPT = "ip link set lo up && echo up && exec cat"
_HOLDER_COMMAND = ["unshare", "--map-root-user", "--net", "sh", "-c", _HOLDER_SCRIPT]


@functools.cache
def can_create_namespace():
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        return False
    return subprocess.run(_HOLDER_COMMAND, input=b"", capture_output=True).stdout == b"up\n"


class NetworkNamespace:
    """A context manager. Every process that it starts is inside the namespace, and is killed on exit."""

    def __enter__(self):
        self._holder = subprocess.Popen(_HOLDER_COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline() == b"up\n"
        self._home = tempfile.TemporaryDirectory(prefix="ray")
        offline_environment = prepare_offline_environment(Path(self._home.name))
        self.environment = os.environ | offline_environment | {"RAY_TMPDIR": self._home.name}
        return self

    def __exit__(self, *exception_info):
        for process in self._list_processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._holder.communicate()
        shutil.rmtree(self._home.name, ignore_errors=True)

    def start(self, *command, env=None):
        """Start `command` inside the namespace, and return its `Popen`."""
        prefix = ["nsenter", f"--target={self._holder.pid}", "--user", "--net", "--preserve-credentials"]
        return subprocess.Popen(
            [*prefix, *map(str, command)],
            env=env or self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, *command, env=None):
        """Run `command` inside the namespace, assert that it succeeds, and return its standard output."""
        process = self.start(*command, env=env)
        stdout, stderr = process.communicate()
        assert process.returncode == 0, stderr
        return stdout

    def start_head(self):
        self._start_node("--head", "--num-cpus=0", f"--port={PORT}", "--include-dashboard=false")

    def add_worker(self, within=()):
        """Add a node with one CPU. `within` is a command prefix that runs `ray start`."""
        # Ray refuses a second node without this variable.
        command_prefix = ["env", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=1", *within]
        self._start_node(f"--address={ADDRESS}", "--num-cpus=1", command_prefix=command_prefix)

    def _start_node(self, *options, command_prefix=()):
        ray_executable = Path(sys.executable).with_name("ray")
        node_options = [f"--node-ip-address={HOST}", "--num-gpus=0", "--object-store-memory=100000000"]
        self.run(*command_prefix, ray_executable, "start", *node_options, *options)

    def _list_processes(self):
        namespace_id = Path(f"/proc/{self._holder.pid}/ns/net").readlink()
        processes = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if Path(f"/proc/{process.pid}/ns/net").readlink() == namespace_id:
                    processes.append(process)
        return processes


def build_study_command(study_file, output_directory, *options):
    return [sys.executable, "-m", "sharpscape", "study", study_file, "--out", output_directory, *options]
