"""The connection to a Ray cluster, and tasks on it. Ray schedules them, and retries when a worker dies."""

import logging
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import as_completed
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import Field

from sharpscape import __version__
from sharpscape.core import fallbacks
from sharpscape.core.errors import InputError
from sharpscape.core.fallbacks import Fallback, report_fallback
from sharpscape.core.validation import NonNegativeFloat, PositiveInteger, validate_value
from sharpscape.distributed.errors import get_task_cause, summarize_ray_error
from sharpscape.distributed.local_ray import start_local_ray
from sharpscape.engine.factory import EngineSpec
from sharpscape.engine.session import EngineFactory

# Retries of a task, and restarts of an actor, after its process has died.
_MAX_RETRIES = 3

_MAX_CPU_COUNT = 4096  # cores for each task; a bound against mistyped values
_CpuCount = Annotated[PositiveInteger, Field(le=_MAX_CPU_COUNT)]


class TaskResult[R](NamedTuple):
    """The outcome of the task for `items[index]`: its return value, or else its error."""

    index: int  # type: ignore[assignment]
    value: R | None
    error: Exception | None


class _Node(NamedTuple):
    node_id: str
    name: str
    cpu_count: float
    gpu_count: float


class Cluster:
    """A connected Ray cluster. `cluster` creates it.

    Attributes:
        cpus: The cores of each task, which is also its number of torch threads.
        gpus: The GPUs of each task.
        workers: The number of tasks that can run at a time.
    """

    def __init__(self, cpus: int | None, gpus: float | None) -> None:
        nodes = _list_nodes()
        if gpus is None:
            gpus = 1.0 if any(node.gpu_count for node in nodes) else 0.0
        self.gpus = gpus
        self.cpus = cpus or _compute_cpu_share(nodes, gpus)
        self._nodes = [node for node in nodes if self._count_slots(node)]
        self.workers = sum(map(self._count_slots, self._nodes))
        if not self.workers:
            raise InputError(
                f"no node of the cluster has {self._format_resources()}; start its workers, or ask for less"
            )

    def __str__(self) -> str:
        return f"Ray, {self.workers} at a time with {self._format_resources()} each"

    def resolve_device(self, requested: str = "auto") -> str:
        """Return the device of a task. Ray selects the GPU, but hides none from a task that has none."""
        device = "cuda" if self.gpus else "cpu"
        if requested not in ("auto", device):
            raise InputError(
                f"tasks with {self._format_resources()} run on {device}, not {requested}; "
                "change the device or --gpus"
            )
        return device

    def check_nodes[S](self, check: Callable[[S], None], shared: S) -> None:
        """Compare the sharpscape version of every node that can run a task, and call `check(shared)` on it.

        Raises:
            InputError: A node has another version, or `check` fails on it. The message names the node.
        """
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        shared_reference = ray.put(shared)
        task: Any = ray.remote(_run_node_check)
        result_references = []
        for node in self._nodes:
            strategy = NodeAffinitySchedulingStrategy(node.node_id, soft=False)
            node_task = task.options(num_cpus=0, num_gpus=0, scheduling_strategy=strategy)
            result_references.append(node_task.remote(__version__, check, shared_reference))
        for node, result_reference in zip(self._nodes, result_references, strict=True):
            try:
                ray.get(result_reference)
            except ray.exceptions.RayError as error:
                raise InputError(
                    f"the worker {node.name} cannot take part: {summarize_ray_error(error)}"
                ) from None

    def map_tasks[T, S, R](
        self, function: Callable[[T, S], R], items: Sequence[T], shared: S
    ) -> Iterator[TaskResult[R]]:
        """Run `function(item, shared)` for each item, and yield the results in order of completion.

        `shared` is sent once. The fallbacks of a task are logged again in this process.

        Raises:
            OSError: A task raised it. A full disk, for example, would make every other task fail too.
        """
        import ray

        shared_reference = ray.put(shared)
        # If the GPUs are given here rather than through `options`, each task with a GPU gets a new process.
        task: Any = ray.remote(num_cpus=self.cpus, num_gpus=self.gpus, max_retries=_MAX_RETRIES)(_run_task)
        indices_by_future = {
            task.remote(function, item, shared_reference, self.cpus).future(): index
            for index, item in enumerate(items)
        }
        for future in as_completed(indices_by_future):
            index = indices_by_future[future]
            try:
                value, task_fallbacks = future.result()
            except ray.exceptions.RayError as error:
                cause = get_task_cause(error)
                if isinstance(cause, OSError):
                    raise cause from None
                yield TaskResult(index, None, error)
                continue
            for fallback in task_fallbacks:
                report_fallback(fallback.kind, fallback.action, fallback.cause)
            yield TaskResult(index, value, None)

    def start_workers(self, spec: EngineSpec) -> AbstractContextManager[EngineFactory]:
        """Start an engine on each worker, for one measurement. This implements `WorkerPool`."""
        from sharpscape.distributed.ray_engine import start_engine_workers  # imports the optional Ray

        actor_options = {
            "num_cpus": self.cpus,
            "num_gpus": self.gpus,
            "max_restarts": _MAX_RETRIES,
            "max_task_retries": _MAX_RETRIES,
        }
        return start_engine_workers(spec, self.resolve_device(), self.workers, actor_options)

    def _count_slots(self, node: _Node) -> int:
        """Return the number of tasks that `node` can run at a time."""
        slot_count = node.cpu_count / self.cpus
        if self.gpus:
            slot_count = min(slot_count, node.gpu_count / self.gpus)
        return int(slot_count)

    def _format_resources(self) -> str:
        cpus = "1 CPU" if self.cpus == 1 else f"{self.cpus} CPUs"
        return f"{cpus} and {self.gpus:g} GPU" if self.gpus else cpus


@contextmanager
def cluster(address: str = "local", cpus: int | None = None, gpus: float | None = None) -> Iterator[Cluster]:
    """Connect to a Ray cluster for the duration of a `with` block.

    If this process is already connected to Ray, that connection is used and stays open.

    Args:
        address: The address of the head node. "local" starts a cluster on this machine, and stops it
            afterwards.
        cpus: The cores for each task. By default one, or an equal share for each GPU.
        gpus: The GPUs for each task. By default one if the cluster has any.

    Yields:
        The value for the `cluster` argument of `sharpness` and `landscape`.

    Raises:
        InputError: Ray is not installed, the cluster cannot be reached, or no node has these resources.
    """
    if cpus is not None:
        cpus = validate_value("cpus", cpus, _CpuCount)
    if gpus is not None:
        gpus = validate_value("gpus", gpus, NonNegativeFloat)
    if not find_spec("ray"):
        raise InputError("a cluster needs the package ray; pip install ray")
    import ray

    with ExitStack() as stack:
        if not ray.is_initialized():
            stack.enter_context(_connect_to_ray(address))
        yield Cluster(cpus, gpus)


@contextmanager
def _connect_to_ray(address: str) -> Iterator[None]:
    import ray

    init_options: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        try:
            if address == "local":
                start_local_ray(Path(stack.enter_context(tempfile.TemporaryDirectory())), **init_options)
            else:
                ray.init(address, **init_options)
        except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
            raise InputError(
                f"cannot join a Ray cluster at {address}: {summarize_ray_error(error)}"
            ) from None
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, sigterm_handler)  # `ray.init` has replaced it
        yield


def _list_nodes() -> list[_Node]:
    import ray

    return [
        _Node(
            node["NodeID"], node["NodeName"], node["Resources"].get("CPU", 0), node["Resources"].get("GPU", 0)
        )
        for node in ray.nodes()
        if node["Alive"]
    ]


def _compute_cpu_share(nodes: Sequence[_Node], gpus: float) -> int:
    """Return the cores that come with `gpus` GPUs on the node that has the fewest, and at least one."""
    shares = [int(node.cpu_count * gpus / node.gpu_count) for node in nodes if node.gpu_count]
    return max(min(shares, default=1), 1)


def _run_node_check[S](expected_version: str, check: Callable[[S], None], shared: S) -> None:
    if __version__ != expected_version:
        raise InputError(
            f"it has sharpscape {__version__} and not {expected_version}; install the same version"
        )
    check(shared)


def _run_task[T, S, R](
    function: Callable[[T, S], R], item: T, shared: S, thread_count: int
) -> tuple[R, list[Fallback]]:
    """Return the value and the fallbacks of one task. A worker's log does not reach the driver."""
    task_fallbacks: list[Fallback] = []

    def collect_fallback(record: logging.LogRecord) -> bool:
        task_fallbacks.append(vars(record)["fallback"])
        return False

    torch.set_num_threads(thread_count)
    fallbacks.logger.addFilter(collect_fallback)
    try:
        return function(item, shared), task_fallbacks
    finally:
        fallbacks.logger.removeFilter(collect_fallback)
