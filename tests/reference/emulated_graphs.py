"""CUDA graphs emulated on any device, so that the logic around them is tested without a GPU.

As on CUDA, a replay runs no Python and uses the memory that the capture saw, a capture cannot read values on
the host, and the results of a replay are not available before its stream is joined.
"""

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from sharpscape.engine.cuda.streams import Graph

_SYNCHRONIZING_OPERATORS = (torch.ops.aten._local_scalar_dense, torch.ops.aten.nonzero, torch.ops.aten.equal)


class _OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in _SYNCHRONIZING_OPERATORS:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            # Aliases keep the memory, also after an assignment to a parameter's `data`.
            self.calls.append((func, *tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}, result))))
        return result


class EmulatedGraphStream:
    def __init__(self, device, index):
        self.replay_count = 0
        self._queued_calls = []

    def capture_graph(self, function):
        function()
        with _OperatorRecorder() as recorder:
            output = function()
        output.fill_(torch.nan)  # a capture computes nothing

        def queue_replay():
            self.replay_count += 1
            self._queued_calls += recorder.calls

        return Graph(queue_replay, output)

    def join(self):
        for func, args, kwargs, outputs in self._queued_calls:
            results = func(*args, **kwargs)
            for output, result in zip(tree_leaves(outputs), tree_leaves(results), strict=True):
                if isinstance(output, Tensor):
                    output.copy_(result)
        self._queued_calls = []
