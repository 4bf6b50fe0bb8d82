import sys
from concurrent.futures import Future
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch


class StubRayError(Exception):
    def __init__(self, cause):
        super().__init__(f"a long report\n{cause!r}")
        self.cause = cause


class StubReference:
    def __init__(self, value=None, error=None):
        self._future = Future()
        if error is None:
            self._future.set_result(value)
        else:
            self._future.set_exception(StubRayError(error))

    def future(self):
        return self._future


class StubRemote:
    """A remote function or actor class. Like Ray, it resolves the references among its arguments."""

    def __init__(self, function, ray):
        self._function = function
        self._ray = ray

    def options(self, **options):
        return self

    def remote(self, *arguments):
        arguments = [
            self._ray.get(value) if isinstance(value, StubReference) else value for value in arguments
        ]
        if isinstance(self._function, type):
            actor = self._function(*arguments)
            self._ray.actor_exit_stack.push(actor._exit_stack)
            return StubActorHandle(actor, self._ray)
        try:
            return StubReference(self._function(*arguments))
        except Exception as error:
            return StubReference(error=error)


class StubActorHandle:
    def __init__(self, actor, ray):
        self._actor = actor
        self._ray = ray

    def __getattr__(self, name):
        return StubRemote(getattr(self._actor, name), self._ray)


class StubRay:
    """The part of Ray's interface that sharpscape uses, run synchronously in this process."""

    exceptions = SimpleNamespace(RayError=StubRayError)

    def __init__(self):
        self.node_resources = [{"CPU": 3}]
        self.uploaded_values = []
        self.actor_exit_stack = ExitStack()

    def nodes(self):
        return [
            {"Alive": True, "NodeID": str(index), "NodeName": f"node{index}", "Resources": resources}
            for index, resources in enumerate(self.node_resources)
        ]

    def remote(self, function=None, **options):
        return self.remote if function is None else StubRemote(function, self)

    def put(self, value):
        self.uploaded_values.append(value)
        return StubReference(value)

    def get(self, reference):
        if isinstance(reference, list):
            return [self.get(item) for item in reference]
        return reference.future().result()

    def kill(self, actor):
        self.actor_exit_stack.close()  # the actors share torch's global modes, so they exit in reverse order


@pytest.fixture
def stub_ray(monkeypatch):
    """Replace Ray by a stub that starts no process and opens no socket."""
    pytest.importorskip("ray")  # for its copy of cloudpickle
    from sharpscape.distributed import ray_engine

    stub = StubRay()
    monkeypatch.setattr(ray_engine, "ray", stub)
    monkeypatch.setitem(sys.modules, "ray", stub)
    monkeypatch.setattr(torch, "set_num_threads", lambda thread_count: None)
    return stub
