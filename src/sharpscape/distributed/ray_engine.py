"""The engine that divides each request among Ray actors, each of which runs a local engine."""

import math
import pickle
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import ray
import torch
from ray import cloudpickle
from torch import Tensor

from sharpscape.core.batches import make_batch_slices
from sharpscape.core.errors import InputError
from sharpscape.distributed.errors import summarize_ray_error
from sharpscape.engine.base import EngineStatus, Losses, LossRequest
from sharpscape.engine.execution import Execution
from sharpscape.engine.factory import EngineSpec, create_engine
from sharpscape.engine.session import EngineContext, EngineFactory

# Points for each worker. With fewer, dividing the examples balances the work better. Empirical.
_MIN_POINTS_PER_WORKER = 4


class _Upload(NamedTuple):
    """A direction, which keeps its id in use, and the reference to its copy in Ray's object store."""

    direction: Mapping[str, Tensor]
    reference: Any


class EngineWorker:
    """The actor. Its engine lasts until Ray ends the process."""

    def __init__(self, pickled_spec: bytes, device: str, module_paths: list[str], thread_count: int) -> None:
        # The driver's paths are needed to import the modules that define the model.
        sys.path += [path for path in module_paths if path not in sys.path]
        torch.set_num_threads(thread_count)
        model, examples, loss, precision, batch_size, selection = cloudpickle.loads(pickled_spec)
        self._exit_stack = ExitStack()
        self._session = self._exit_stack.enter_context(
            create_engine(model, examples, loss, device, precision, batch_size, selection=selection)
        )
        self._directions: dict[Any, dict[str, Tensor]] = {}  # by object reference

    def get_device_type(self) -> str:
        return self._session.device.type

    def compute_losses(self, request: LossRequest, references: list[Any]) -> tuple[Losses, Execution]:
        """Evaluate `request` along the directions that `references` name. Each is fetched once."""
        if references:
            self._directions = {reference: self._fetch_direction(reference) for reference in references}
        request = request._replace(
            directions=[self._directions[reference] for reference in references],
            example_indices=request.example_indices.copy(),  # Ray's arrays are read-only
        )
        (losses,) = self._session.compute_losses([request])
        return losses, self._session.get_execution(moved=())

    def _fetch_direction(self, reference: Any) -> dict[str, Tensor]:
        if reference in self._directions:
            return self._directions[reference]
        return self._session.weights.move_to_device(ray.get(reference))


class RayEngine:
    """Sends a part of each request to each worker, and records the workers' fallbacks."""

    def __init__(self, workers: Sequence[Any], device: str, context: EngineContext) -> None:
        self._workers = workers
        self._profile = context.profile
        self._log = context.log
        self._status = EngineStatus(
            context.runner.path,
            device,
            self._profile.batch_sizes.forward,
            self._profile.low_precisions,
        )
        self._uploads: dict[int, _Upload] = {}  # of the last call that had directions, by the direction's id
        self._next_worker_index = 0

    def compute_losses(self, requests: Sequence[LossRequest]) -> list[Losses]:
        """Submit every request before waiting for any, so that small ones run on different workers."""
        directions = {id(direction): direction for request in requests for direction in request.directions}
        if directions:
            self._uploads = {key: self._upload_direction(direction) for key, direction in directions.items()}
        submissions = [self._submit_request(request) for request in requests]
        return [self._collect_losses(*submission) for submission in submissions]

    def get_status(self) -> EngineStatus:
        return self._status

    def _submit_request(self, request: LossRequest) -> tuple[list[Any], bool]:
        references = [self._uploads[id(direction)].reference for direction in request.directions]
        units_per_batch = 1 if self._profile.has_fixed_batches else self._profile.batch_sizes.forward
        shards, is_split_by_units = split_request(
            request._replace(directions=()), len(self._workers), units_per_batch
        )
        futures = []
        for shard in shards:
            futures.append(self._workers[self._next_worker_index].compute_losses.remote(shard, references))
            self._next_worker_index = (self._next_worker_index + 1) % len(self._workers)
        return futures, is_split_by_units

    def _collect_losses(self, futures: list[Any], is_split_by_units: bool) -> Losses:
        responses = ray.get(futures)
        for _, execution in responses:
            self._record_execution(execution)
        parts = [losses for losses, _ in responses]
        return Losses.concatenate_units(parts) if is_split_by_units else Losses.concatenate_points(parts)

    def _upload_direction(self, direction: Mapping[str, Tensor]) -> _Upload:
        """Put `direction` into the object store, unless the previous call has done that."""
        if id(direction) in self._uploads:
            return self._uploads[id(direction)]
        return _Upload(direction, ray.put({name: part.cpu() for name, part in direction.items()}))

    def _record_execution(self, execution: Execution) -> None:
        if execution.path == "plain":
            self._status = self._status._replace(path="plain")
        # Each response repeats all the fallbacks of its worker, and the workers usually have the same ones.
        for fallback in execution.fallbacks:
            if fallback not in self._log.fallbacks:
                self._log.record_fallback(fallback.kind, fallback.action, fallback.cause)


def split_request(
    request: LossRequest, worker_count: int, units_per_batch: int
) -> tuple[list[LossRequest], bool]:
    """Return at most `worker_count` shards, and whether they divide the units rather than the points."""
    point_count = len(request.coefficients)
    units = request.example_indices
    # In whole batches, so that each example is in the same batch as on one machine.
    batches_per_worker = math.ceil(len(units) / (units_per_batch * worker_count))
    unit_slices = make_batch_slices(len(units), units_per_batch * batches_per_worker)
    point_shard_count = min(point_count, worker_count)
    has_few_points = point_count < _MIN_POINTS_PER_WORKER * worker_count
    if has_few_points and len(unit_slices) >= point_shard_count:
        return [request._replace(example_indices=units[unit_slice]) for unit_slice in unit_slices], True
    coefficient_shards = np.array_split(request.coefficients, point_shard_count)
    return [request._replace(coefficients=coefficients) for coefficients in coefficient_shards], False


@contextmanager
def start_engine_workers(
    spec: EngineSpec, device: str, worker_count: int, actor_options: Mapping[str, Any]
) -> Iterator[EngineFactory]:
    """Start the actors, yield the factory of a `RayEngine` that uses them, and end them afterwards.

    Raises:
        InputError: `spec` cannot be pickled, or a worker fails.
    """
    try:
        spec_reference = ray.put(cloudpickle.dumps(spec))
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(f"the model, data and loss cannot be sent to the workers: {error}") from None
    actor_class: Any = ray.remote(EngineWorker).options(**actor_options)
    thread_count = actor_options["num_cpus"]
    workers = [
        actor_class.remote(spec_reference, device, sys.path, thread_count) for _ in range(worker_count)
    ]
    try:
        device_types = sorted(set(ray.get([worker.get_device_type.remote() for worker in workers])))
        yield partial(RayEngine, workers, f"{worker_count} Ray workers ({', '.join(device_types)})")
    except ray.exceptions.RayError as error:
        raise InputError(f"a worker cannot take part: {summarize_ray_error(error)}") from None
    finally:
        for worker in workers:
            ray.kill(worker)
