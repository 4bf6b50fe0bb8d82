"""The reference engine, which evaluates one point in each forward pass and so supports any model."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from sharpscape.core import devices
from sharpscape.core.devices import LowPrecision
from sharpscape.core.errors import InputError
from sharpscape.engine.base import EngineStatus, Losses, LossRequest
from sharpscape.engine.batch_size import select_fastest_batch_size
from sharpscape.engine.out_of_memory import reduce_memory_use
from sharpscape.engine.profile import ModelProfile
from sharpscape.engine.runner import Chunk, ModelRunner

# Batches of work after which timing a few batch sizes is worth its cost. Only requests with enough examples
# for the largest candidate size count. Empirical.
_MIN_BATCH_COUNT_FOR_TIMING = 400
_MIN_REQUEST_BATCH_COUNT = 4


class SequentialEngine:
    """Writes each point into the model's weights, and runs the examples through it.

    It queues all the requests of a call, and then waits for the device once. After an error it retries with
    less memory, in full precision or without fusion, and records that.
    `allow_timing=False` keeps the estimated batch size, and so the same rounding in every process.
    """

    def __init__(self, runner: ModelRunner, profile: ModelProfile, *, allow_timing: bool = True) -> None:
        self._runner = runner
        self._profile = profile
        self._batch_size = profile.batch_sizes.forward
        self._low_precision_batch_size = profile.batch_sizes.low_precision
        self._low_precisions = profile.low_precisions
        self._may_time_batch_sizes = allow_timing and profile.batch_sizes.is_adjustable
        self._large_evaluation_count = 0

    def compute_losses(self, requests: Sequence[LossRequest]) -> list[Losses]:
        log = self._runner.log
        settings = (self._batch_size, self._low_precision_batch_size, self._runner.fusion)
        fallback_count = len(log.fallbacks)
        try:
            return self._collect_losses([self._submit_request(request) for request in requests])
        except RuntimeError, InputError:
            # The fallbacks did not help, so a caller that releases memory and retries starts without them.
            self._batch_size, self._low_precision_batch_size, self._runner.fusion = settings
            log.fallbacks[fallback_count:] = [
                fallback
                for fallback in log.fallbacks[fallback_count:]
                if fallback.kind not in ("batch_size", "fusion")
            ]
            raise

    def get_status(self) -> EngineStatus:
        runner = self._runner
        return EngineStatus(runner.path, str(runner.device), self._batch_size, self._low_precisions)

    def _submit_chunk(self, request: LossRequest, chunk: Chunk) -> Tensor:
        return self._runner.submit_chunk(request, chunk)

    def _collect_losses(self, submissions: Sequence[Sequence[Tensor]]) -> list[Losses]:
        return self._runner.collect_losses(submissions)

    def _submit_request(self, request: LossRequest) -> list[Tensor]:
        """Queue the chunks of `request`. An error repeats this request only."""
        if self._may_time_batch_sizes and self._select_precision(request) is None:
            if len(request.example_indices) >= _MIN_REQUEST_BATCH_COUNT * self._batch_size:
                self._large_evaluation_count += request.count_evaluations()
            if self._large_evaluation_count > _MIN_BATCH_COUNT_FOR_TIMING * self._batch_size:
                self._time_batch_sizes()
        while True:
            request = request._replace(low_precision=self._select_precision(request))
            is_bfloat16 = request.low_precision == "bfloat16"
            batch_size = self._low_precision_batch_size if is_bfloat16 else self._batch_size
            try:
                chunks = self._runner.iterate_chunks(request.example_indices, batch_size)
                return [self._submit_chunk(request, chunk) for chunk in chunks]
            except RuntimeError as error:
                if not self._recover_from_error(error, batch_size, request.low_precision):
                    raise

    def _select_precision(self, request: LossRequest) -> LowPrecision | None:
        if self._profile.precision == "bfloat16":
            return "bfloat16"
        return request.low_precision if request.low_precision in self._low_precisions else None

    def _recover_from_error(
        self, error: RuntimeError, batch_size: int, low_precision: LowPrecision | None
    ) -> bool:
        """Apply the fallback for `error`, and return whether there is one."""
        if devices.is_out_of_memory(error):
            max_size = reduce_memory_use(self._runner, self._profile, batch_size, error)
            if max_size is not None:
                self._batch_size = min(self._batch_size, max_size)
                self._low_precision_batch_size = min(self._low_precision_batch_size, max_size)
                self._may_time_batch_sizes = False
                return True
        elif low_precision in self._low_precisions:  # an operator has no kernel in that precision
            self._low_precisions = tuple(other for other in self._low_precisions if other != low_precision)
            self._runner.log.record_fallback(
                low_precision, f"Screening in {low_precision} was disabled", error
            )
            return True
        if self._runner.fusion is None:
            return False
        self._runner.disable_fusion(error)
        return True

    def _time_batch_sizes(self) -> None:
        def run_examples(example_count: int, batch_size: int) -> None:
            self._runner.compute_losses(LossRequest.at_center(np.arange(example_count)), batch_size)
            self._runner.log.add_evaluations(example_count)

        self._may_time_batch_sizes = False
        self._batch_size = select_fastest_batch_size(
            run_examples,
            self._batch_size,
            self._profile.batch_sizes.minimum,
            self._profile.example_count,
            self._runner.device,
            self._runner.log,
        )
