"""The result of `hessian`."""

from dataclasses import dataclass, field
from os import PathLike
from typing import TYPE_CHECKING, Literal

from torch import Tensor

from sharpscape.engine.execution import Execution
from sharpscape.measures.hessian.lanczos import Density
from sharpscape.measures.hessian.trace import Trace
from sharpscape.storage.result import Result, format_with_interval
from sharpscape.storage.serialization import declare_keys

if TYPE_CHECKING:
    from sharpscape.rendering.figures import StyledFigure

HessianStatus = Literal["converged", "step_limit", "diverged"]


@declare_keys(
    "eigenvalues",
    "residuals",
    "trace",
    "trace_stderr",
    "trace_interval",
    "layers",
    "density",
    "status",
    "parameters",
    "examples",
    "of_examples",
    "seed",
    "evaluations",
    "execution",
    "notes",
    unstored=["eigenvectors"],
)
@dataclass(frozen=True, repr=False)
class Hessian(Result):
    """The curvature at the model's weights. See the manual's page "Curvature".

    Attributes:
        eigenvalues: The largest eigenvalues, in descending order.
        residuals: ‖Hv − λv‖ for each. An eigenvalue lies within that distance of λ.
        eigenvectors: For each, tensors on the CPU by parameter name. `to_dict` omits them.
        trace: The estimated trace, if it was requested.
        trace_stderr: Its standard error.
        trace_interval: Its 95% confidence interval.
        layers: Each module's part of the trace, with `value`, `stderr` and `interval`.
        density: The spectral density as `nodes` and `weights`, if it was requested.
        status: Why the eigenvalue iteration stopped.
        parameters: The dimension of the Hessian.
        examples: The number of examples used.
        of_examples: The number of examples in the data.
        seed: The argument of `hessian`.
        evaluations: The number of examples that were passed through the model, by all calls with this `out`.
        execution: How the derivatives were computed.
        notes: Anything else that affects the values.
    """

    eigenvalues: tuple[float, ...]
    residuals: tuple[float, ...]
    eigenvectors: tuple[dict[str, Tensor], ...] = field(compare=False)
    trace: float | None
    trace_stderr: float | None
    trace_interval: tuple[float, float] | None
    layers: dict[str, Trace]
    density: Density | None
    status: HessianStatus
    parameters: int
    examples: int
    of_examples: int
    seed: int
    evaluations: int
    execution: Execution
    notes: tuple[str, ...]

    def plot(self, file: str | PathLike[str] | None = None) -> "StyledFigure":
        """Draw the eigenvalues or their density, and the trace by layer.

        Args:
            file: A .png, .svg or .pdf file to write the figure to.

        Returns:
            The matplotlib figure.
        """
        from sharpscape.measures.hessian.plots import draw_hessian

        figure = draw_hessian(self.eigenvalues, self.residuals, self.density, self.parameters, self.layers)
        return figure.write(file)

    def __repr__(self) -> str:
        return f"<Hessian with top eigenvalue {self.eigenvalues[0]:.4g}, {self.status}>"

    def __str__(self) -> str:
        if self.status == "diverged":
            return (
                "The Hessian is undefined: the loss or its derivatives are not finite at the model's weights."
            )
        pairs = zip(self.eigenvalues, self.residuals, strict=True)
        values = ", ".join(f"{value:.4g} (residual {residual:.2g})" for value, residual in pairs)
        is_sample = self.examples < self.of_examples
        scope = f"a sample of {self.examples:,} of" if is_sample else "all"
        subject = "eigenvalues are" if len(self.eigenvalues) > 1 else "eigenvalue is"
        sentences = [f"On {scope} {self.of_examples:,} examples, the Hessian's top {subject} {values}."]
        if self.status == "step_limit":
            sentences.append("The limit on steps stopped them short of the tolerance.")
        if self.trace is not None and self.trace_interval is not None:
            sentences.append(f"Its trace is {format_with_interval(self.trace, *self.trace_interval)}.")
        if is_sample:
            sentences.append(
                "These describe that sample: another would differ by more than the errors shown."
            )
        return " ".join([*sentences, *self.notes])
