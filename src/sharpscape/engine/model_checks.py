"""Checks on the user's model that a perturbation takes effect, and that its loss is repeatable."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sharpscape.core import devices
from sharpscape.core.arrays import Indices
from sharpscape.core.errors import InputError, format_truncated_list
from sharpscape.data.sampling import sample_indices
from sharpscape.engine.base import Losses, LossRequest
from sharpscape.engine.parameters import Weights
from sharpscape.engine.runner import ModelRunner
from sharpscape.engine.weight_caches import WeightCacheDetector
from sharpscape.losses.adapters import LossAdapter

# Relative difference between two evaluations of one batch at one point that reordered sums explain.
_REPEAT_TOLERANCE = 1e-5

# Relative differences between losses that rounding explains, in float32 and in 10 or fewer bits. Empirical.
_FULL_PRECISION_TOLERANCE = 1e-3
_LOW_PRECISION_TOLERANCE = 3e-2

# Difference in loss that rounding explains for a loss near zero. Empirical.
ABSOLUTE_TOLERANCE = 1e-6

# Fraction of the mean loss below which an example's loss is compared absolutely. Empirical.
_SMALL_LOSS_FRACTION = 0.1

# Coefficients of the check direction. Away from θ*, the losses are not all near zero, and a stale weight
# changes them. The values are arbitrary.
_CHECK_COEFFICIENT = 0.3
_SECOND_CHECK_COEFFICIENT = -0.2
_ZERO_WEIGHT_SCALE = 0.1

# Successive samples. The second is larger, since an expert or an embedding may be used by few examples.
_EFFECT_TEST_EXAMPLE_COUNTS = (4, 64)

# What a model or a loss raises for a batch of a size that it does not accept.
BATCH_SIZE_ERRORS = (RuntimeError, ValueError, IndexError, AssertionError, ZeroDivisionError)


class ModelChecks:
    """Evaluates the model along one fixed direction from θ*, and compares the losses.

    Attributes:
        runner: The runner under test.
        probe: The indices of a few examples.
        probe_losses: Their losses in one batch, at `_CHECK_COEFFICIENT`.
        tolerance: The relative rounding error of the arithmetic in use.
    """

    def __init__(self, runner: ModelRunner, weights: Weights, probe: Indices, tolerance: float) -> None:
        self.runner = runner
        self.probe = probe
        self.tolerance = tolerance
        self._weights = weights
        self._direction = _build_check_direction(weights)
        if weights.is_partial:  # LoRA's initial B is zero, which would hide the effect of every weight
            for part in self._direction.values():
                if not part.any():
                    part.copy_(_ZERO_WEIGHT_SCALE * torch.arange(part.numel()).cos().view(part.shape))
        self.probe_losses = self._compute_probe_losses(_CHECK_COEFFICIENT)

    def require_determinism(self) -> None:
        if not self.reproduces_probe(len(self.probe)):
            raise InputError(
                "the model gives different losses for the same input in eval mode; disable its "
                "randomness (F.dropout needs training=self.training) and any state that forward updates"
            )

    def verify_perturbation(self, center_losses: Losses, cache_detector: WeightCacheDetector) -> None:
        """Ensure that a loss depends on the current weights and on no earlier point.

        Two points and then θ* are evaluated in sequence, as a measure does. Each is also evaluated
        independently, from the module attributes that the model started with. If they differ, every
        point is evaluated in the second way. `cache_detector` must have seen the pass of `center_losses`.

        Raises:
            InputError: The model has a cache or a state that cannot be reset, or reads no parameter.
        """
        sequential_losses = [
            self.probe_losses,
            self._compute_probe_losses(_SECOND_CHECK_COEFFICIENT),
            self._compute_probe_losses(0.0),
        ]
        has_cache = bool(cache_detector.find_cached_parameters())
        reads_parameters = bool(cache_detector.read_parameters)
        self._weights.resets_modules = True
        independent_losses = [
            self._compute_probe_losses(_CHECK_COEFFICIENT),
            self._compute_probe_losses(_SECOND_CHECK_COEFFICIENT),
            center_losses,
        ]
        is_stateless = all(
            are_losses_close(sequential, independent, _REPEAT_TOLERANCE)
            for sequential, independent in zip(sequential_losses, independent_losses, strict=True)
        )
        if is_stateless and not has_cache:
            self._weights.apply_perturbation(())
            self._weights.resets_modules = False
        else:
            self.probe_losses = independent_losses[0]
            self._verify_module_reset(center_losses, cache_detector)
        is_constant = all(np.array_equal(losses.sums, center_losses.sums) for losses in independent_losses)
        if is_constant and not reads_parameters and self._direction:
            raise InputError(
                "the loss reads none of the model's parameters, so perturbing them has no effect; "
                "batch_loss and forward must use the model that is measured, and no copy of it"
            )

    def set_loss_adapter(self, loss_adapter: LossAdapter) -> None:
        """Replace the runner by one with `loss_adapter`. `probe_losses` is stale until `reset_probe`."""
        self.runner = replace(self.runner, loss_adapter=loss_adapter)

    def reset_probe(self, example_count: int) -> None:
        """Keep the first `example_count` examples of the probe, and compute their losses again."""
        self.probe = self.probe[:example_count]
        self.probe_losses = self._compute_probe_losses(_CHECK_COEFFICIENT)

    def get_finite_coefficient(self) -> float:
        """Return the coefficient of the check point, or that of θ* if the losses there are not finite."""
        return _CHECK_COEFFICIENT if np.isfinite(self.probe_losses.sums).all() else 0.0

    def reproduces_probe(self, batch_size: int) -> bool:
        return self.find_mismatch(self.probe_losses, self.probe, batch_size) is None

    def find_mismatch(
        self, expected: Losses, indices: Indices, batch_size: int, coefficient: float = _CHECK_COEFFICIENT
    ) -> str | Exception | None:
        """Return why batches of `batch_size` do not give the `expected` losses, or None if they do."""
        outcome = self.try_compute_losses(coefficient, indices, batch_size)
        if isinstance(outcome, Exception):
            return outcome
        if are_losses_close(outcome, expected, self.tolerance):
            return None
        return f"the losses differ from the reference by more than the relative tolerance {self.tolerance:g}"

    def try_compute_losses(self, coefficient: float, indices: Indices, batch_size: int) -> Losses | Exception:
        """Return the losses, or the error of a model or loss that does not accept such batches."""
        try:
            return self.compute_losses(coefficient, indices, batch_size)
        except BATCH_SIZE_ERRORS as error:
            if devices.is_out_of_memory(error):
                raise
            return error.with_traceback(None)  # the frames would keep the activations in memory

    def compute_losses(
        self,
        coefficient: float,
        indices: Indices,
        batch_size: int,
        observers: Sequence[TorchFunctionMode] = (),
    ) -> Losses:
        """Return the losses at θ* + `coefficient` · the check direction."""
        request = LossRequest([self._direction], np.array([[coefficient]]), indices)
        losses = self.runner.compute_losses(request, batch_size, observers=observers)
        self.runner.log.add_evaluations(len(indices))
        return losses

    def _compute_probe_losses(
        self, coefficient: float, observers: Sequence[TorchFunctionMode] = ()
    ) -> Losses:
        return self.compute_losses(coefficient, self.probe, len(self.probe), observers)

    def _verify_module_reset(self, center_losses: Losses, cache_detector: WeightCacheDetector) -> None:
        """Raise InputError unless resetting the modules' attributes removes every trace of earlier points."""
        self.require_determinism()
        cache_detector.start_pass()
        repeated_center_losses = self._compute_probe_losses(0.0, [cache_detector])
        cached_names = cache_detector.find_cached_parameters()
        if cached_names:
            raise InputError(
                f"the model reads a cached copy of {format_truncated_list(cached_names)}, so perturbing the "
                "weights would not change its loss; clear that cache, or compute it in forward"
            )
        if not are_losses_close(repeated_center_losses, center_losses, self.tolerance):
            raise InputError(
                "the loss at the model's weights differs after it was evaluated at perturbed weights; "
                "disable the state that forward updates, such as a quantization observer"
            )


def is_selection_ineffective(runner: ModelRunner, weights: Weights, batch_size: int) -> bool:
    """Return whether a perturbation in proportion to a part of the weights changes no tested loss."""
    if not weights.is_partial:
        return False
    direction = _build_check_direction(weights)
    for example_count in _EFFECT_TEST_EXAMPLE_COUNTS:
        indices = sample_indices(len(runner.examples), example_count, seed=0)
        request = LossRequest([direction], np.array([[_CHECK_COEFFICIENT], [0.0]]), indices)
        perturbed, center = runner.compute_losses(request, batch_size).sums
        runner.log.add_evaluations(request.count_evaluations())
        if not (np.isfinite(center).all() and np.array_equal(center, perturbed)):
            return False
    return True


def _build_check_direction(weights: Weights) -> dict[str, Tensor]:
    selected = {name: weights.center[name] for name in weights.selected_names}
    direction = {name: weight.roll(1) for name, weight in selected.items() if weight.is_floating_point()}
    return {name: part for name, part in direction.items() if part.ndim > 1} or direction


def get_rounding_tolerance(is_low_precision: bool) -> float:
    return _LOW_PRECISION_TOLERANCE if is_low_precision else _FULL_PRECISION_TOLERANCE


def are_losses_close(losses: Losses, expected: Losses, tolerance: float) -> bool:
    """Compare losses. An example's loss near zero is compared on the scale of the mean loss."""
    mean_loss = np.abs(np.nan_to_num(expected.sums, posinf=0, neginf=0)).mean()
    absolute_tolerance = ABSOLUTE_TOLERANCE + tolerance * mean_loss * _SMALL_LOSS_FRACTION
    has_same_weights = np.allclose(losses.weights, expected.weights, tolerance)
    return has_same_weights and np.allclose(losses.sums, expected.sums, tolerance, absolute_tolerance)
