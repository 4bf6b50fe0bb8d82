"""A record of what a measure requests from its engine."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from sharpscape.engine.autograd import AutogradEngine
from sharpscape.engine.factory import use_engine
from sharpscape.engine.sequential import SequentialEngine
from sharpscape.engine.session import EngineSession


@contextmanager
def record_engine_calls():
    """Yield a list that receives each engine call's requests, without their directions."""
    calls = []

    class RecordingEngine(SequentialEngine):
        def compute_losses(self, requests):
            calls.append([request._replace(directions=()) for request in requests])
            return super().compute_losses(requests)

    with use_engine(lambda context: RecordingEngine(context.runner, context.profile)):
        yield calls


@contextmanager
def count_passes(interrupt_at=None):
    """Yield a counter of backward passes and loss requests. Pass `interrupt_at` raises KeyboardInterrupt."""
    counter = SimpleNamespace(pass_count=0)

    def patch_method(cls, name):
        method = getattr(cls, name)

        def count_call(*args, **kwargs):
            counter.pass_count += 1
            if counter.pass_count == interrupt_at:
                raise KeyboardInterrupt
            return method(*args, **kwargs)

        return patch.object(cls, name, count_call)

    with patch_method(AutogradEngine, "_compute_gradients"), patch_method(EngineSession, "compute_losses"):
        yield counter
