"""The resume file of `sharpness`: the finished planes, and then the results."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from sharpscape.core.arrays import Floats
from sharpscape.core.devices import LowPrecision
from sharpscape.data.sampling import sample_indices
from sharpscape.data.units import count_units
from sharpscape.engine.session import EngineSession
from sharpscape.measures.resume import (
    PROBE_EXAMPLE_COUNT,
    compute_session_identity,
    create_mismatch_error,
    require_same_inputs,
)
from sharpscape.measures.sharpness.estimator import Round, SharpnessEstimator
from sharpscape.measures.sharpness.plane_maximum import PlaneMaximum
from sharpscape.measures.sharpness.result import Sharpness
from sharpscape.measures.sharpness.search import Population
from sharpscape.storage.records import read_record, write_record
from sharpscape.storage.serialization import Record, declare_keys, from_record, to_record

# Allowances for rounding on another device or with another batch size (empirical).
_MEAN_LOSS_RELATIVE_TOLERANCE = 2e-5
_TOKEN_MEAN_LOSS_RELATIVE_TOLERANCE = 2e-4  # release 0.1.0 summed over a vocabulary less precisely
_LOW_PRECISION_MEAN_LOSS_RELATIVE_TOLERANCE = 1e-2
_MEAN_LOSS_ABSOLUTE_TOLERANCE = 1e-7


@declare_keys(
    "identity",
    ("probe", "probe_losses"),
    ("data", "data_digest"),
    ("peaks", "maxima"),
    ("whole_disc", "fully_searched_planes"),
    ("evaluations", "evaluation_count"),
    "seconds",
    ("screened", "used_low_precision"),
    "results",
    "rounds",
    "screening",
)
@dataclass(frozen=True, kw_only=True)
class ResumeState:
    """The content of a resume file. The totals cover all calls that wrote to it."""

    identity: str
    probe_losses: tuple[float, ...]
    data_digest: str | None = None
    maxima: tuple[tuple[PlaneMaximum, ...], ...]  # by estimator, then by plane
    fully_searched_planes: tuple[tuple[int, ...], ...]  # by estimator
    evaluation_count: int
    seconds: float
    used_low_precision: bool
    results: tuple[Record, ...] = ()  # of the last call that finished
    rounds: tuple[Round, ...] = ()  # by estimator; release 0.1.0 has none
    screening: LowPrecision = "bfloat16"  # if `used_low_precision`; release 0.1.0 has no other

    def get_screening(self) -> LowPrecision | None:
        return self.screening if self.used_low_precision else None


class ResumeFile:
    """Restores the estimators from `path` if it exists, and stores their progress there.

    Attributes:
        previous: The state that earlier calls left, which is empty for a new file.

    Raises:
        InputError: `path` holds a measurement of another model, data or settings.
    """

    def __init__(
        self,
        path: Path,
        estimators: Sequence[SharpnessEstimator],
        session: EngineSession,
        identity: str,
        data_digest: str | None,
    ) -> None:
        self._path = path
        self._estimators = estimators
        self._session = session
        probe_losses = np.hstack([_compute_probe_losses(estimator.population) for estimator in estimators])
        self._empty_state = ResumeState(
            identity=identity,
            probe_losses=tuple(probe_losses.tolist()),
            data_digest=data_digest,
            maxima=((),) * len(estimators),
            fully_searched_planes=((),) * len(estimators),
            evaluation_count=0,
            seconds=0.0,
            used_low_precision=False,
        )
        self.previous = self._read_state() if path.exists() else self._empty_state
        self._state = self.previous
        rounds = self.previous.rounds or (Round(),) * len(estimators)
        for index, estimator in enumerate(estimators):
            estimator.restore_planes(
                self.previous.maxima[index], self.previous.fully_searched_planes[index], rounds[index]
            )

    def save_progress(self, evaluation_count: int, seconds: float, screening: LowPrecision | None) -> None:
        """Store the estimators' planes, with totals that include those of `previous`."""
        state = replace(
            self._empty_state,
            maxima=tuple(estimator.maxima for estimator in self._estimators),
            fully_searched_planes=tuple(
                tuple(sorted(estimator.fully_searched_planes)) for estimator in self._estimators
            ),
            evaluation_count=evaluation_count,
            seconds=seconds,
            used_low_precision=screening is not None,
            screening=screening or self._empty_state.screening,
            results=self.previous.results,
            rounds=tuple(estimator.round for estimator in self._estimators),
        )
        self._write_state(state)

    def save_results(self, results: Sequence[Sharpness]) -> None:
        """Add the results, for `Sharpness.load`."""
        self._write_state(replace(self._state, results=tuple(result.to_dict() for result in results)))

    def load_final_results(self) -> list[Sharpness]:
        """Return the stored results if they include every stored plane and meet the tolerance; else none."""
        results = [from_record(Sharpness, record, self._path) for record in self.previous.results]
        subset_results = [subset for result in results for subset in (result, *result.groups.values())]
        is_final = all(
            result.status in ("complete", "converged", "flat")
            and len(result.planes) == len(estimator.maxima)
            and (result.tolerance or 0) <= estimator.config.effective_tolerance
            for result, estimator in zip(subset_results, self._estimators, strict=False)
        )
        return results if is_final else []

    def _write_state(self, state: ResumeState) -> None:
        write_record(self._path, to_record(state), with_checksum=True)
        self._state = state

    def _read_state(self) -> ResumeState:
        record = read_record(self._path)
        # Compared before decoding, so that another kind of record is not reported as corrupt.
        require_same_inputs(self._path, record, to_record(self._empty_state))
        state = from_record(ResumeState, record, self._path)
        for estimator, maxima in zip(self._estimators, state.maxima, strict=True):
            if maxima and self._has_other_mean_loss(estimator, maxima[0]):
                raise create_mismatch_error(self._path, "the loss on all the examples differs")
        return state

    def _has_other_mean_loss(self, estimator: SharpnessEstimator, stored: PlaneMaximum) -> bool:
        """Return whether both calls computed L(θ*) on all the data, with different results."""
        if estimator.exact_center is None or stored.sample_size != estimator.population.unit_count:
            return False
        relative_tolerance = _MEAN_LOSS_RELATIVE_TOLERANCE
        if self._session.profile.loss_adapter.chunk_width is not None:
            relative_tolerance = _TOKEN_MEAN_LOSS_RELATIVE_TOLERANCE
        if self._session.get_execution(()).precision not in ("float32", "float64"):
            relative_tolerance = _LOW_PRECISION_MEAN_LOSS_RELATIVE_TOLERANCE
        return not np.isclose(
            stored.center_loss,
            estimator.exact_center.loss,
            rtol=relative_tolerance,
            atol=_MEAN_LOSS_ABSOLUTE_TOLERANCE,
        )


def compute_identity(
    session: EngineSession, estimators: Sequence[SharpnessEstimator], radii: Sequence[float]
) -> str:
    """Return the hash of the weights and options that the stored planes depend on.

    `radii` has each estimator's radius as the caller passed it, since 1 and 1.0 have different hashes.
    """
    estimator_identities = []
    for estimator, radius in zip(estimators, radii, strict=True):
        config = estimator.config
        options = {
            # Planes stay valid under another tolerance or time budget, so a later call may add to them.
            "tolerance": None,
            "time_budget": None,
            "planes": config.planes,
            "examples": config.examples,
            "exhaustive": config.exhaustive,
            "radius": radius,
            "variant": config.variant,
            "seed": config.seed,
            **config.get_batch_norm_identity(),
        }
        estimator_identities.append([options, estimator.population.unit_count])
    return compute_session_identity(session, [estimator_identities, estimators[0].config.precision])


def _compute_probe_losses(population: Population) -> Floats:
    sample_size = count_units(PROBE_EXAMPLE_COUNT, population.unit_size)
    return population.get_center_losses(sample_indices(population.unit_count, sample_size, 0)).sums[0]
