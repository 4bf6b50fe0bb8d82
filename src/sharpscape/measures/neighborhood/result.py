"""The result of `adaptive_sharpness` and `keskar_sharpness`."""

from dataclasses import dataclass
from typing import Any, Literal

from sharpscape.engine.execution import Execution
from sharpscape.storage.result import Result, format_with_interval
from sharpscape.storage.serialization import declare_keys

RiseStatus = Literal["complete", "overflow", "diverged"]


@declare_keys(
    "measure",
    "value",
    "stderr",
    "interval",
    "status",
    "center_loss",
    "settings",
    "evaluations",
    "execution",
    "notes",
)
@dataclass(frozen=True, repr=False)
class Rise(Result):
    """Adaptive or Keskar's sharpness. See the manual's page "Curvature".

    Attributes:
        measure: The name of the measure, with its main settings.
        value: The value of the measure.
        stderr: Its standard error over groups or draws; None if there is only one.
        interval: Its 95% confidence interval; None if `stderr` is.
        status: "overflow" if the loss is not finite nearby, and "diverged" if it is not finite at θ*.
        center_loss: L(θ*) on the examples used.
        settings: The options as they applied.
        evaluations: The number of examples that were passed through the model, by all calls with this `out`.
        execution: How the losses were computed.
        notes: Anything else that affects the value.
    """

    measure: str
    value: float
    stderr: float | None
    interval: tuple[float, float] | None
    status: RiseStatus
    center_loss: float
    settings: dict[str, Any]
    evaluations: int
    execution: Execution
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        return f"<{self.measure}: {self.value:.4g}, {self.status}>"

    def __str__(self) -> str:
        if self.status == "diverged":
            return f"{self.measure} is undefined: the loss at the model's weights is not finite."
        value = format_with_interval(self.value, *self.interval) if self.interval else f"{self.value:.4g}"
        sentences = [f"{self.measure} is {value}, where the loss is {self.center_loss:.3g}."]
        if self.status == "overflow":
            sentences.append("The loss is not finite nearby; try a smaller neighborhood.")
        return " ".join([*sentences, *self.notes])
