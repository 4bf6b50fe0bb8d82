"""The record of how a measurement was computed. This module does not import torch."""

from dataclasses import dataclass, field
from typing import Literal

from sharpscape.core.fallbacks import Fallback, report_fallback
from sharpscape.storage.serialization import declare_keys

Precision = Literal["mixed", "float32", "tf32", "bfloat16"]
Normalization = Literal["filter", "layer", "none"]
ExecutionPath = Literal["fast", "plain"]


@declare_keys(
    "path", "device", "batch_size", "precision", "screening", "tf32", "moved", "fixed_batches", "fallbacks"
)
@dataclass(frozen=True)
class Execution:
    """How a measurement was computed.

    Attributes:
        path: "fast" if convolutions were fused with the operations after them, else "plain".
        device: The device, or the Ray workers.
        batch_size: The number of examples in a forward pass.
        precision: The precision of the reported numbers.
        screening: The lower precision in which maxima were selected, or scored before a correction, if any.
        tf32: Whether TF32 arithmetic was used.
        moved: The names of the tensors that were perturbed.
        fixed_batches: Whether the data was split into batches once, so that `batch_size` defines the value.
        fallbacks: The optimizations that were abandoned, each with its cause.
    """

    path: ExecutionPath
    device: str
    batch_size: int
    precision: str
    screening: str | None
    tf32: bool
    moved: tuple[str, ...]
    fixed_batches: bool = False
    fallbacks: tuple[Fallback, ...] = ()


@dataclass
class ExecutionLog:
    """The work and the fallbacks of one measurement so far, shared by its probing and its engines.

    Attributes:
        evaluation_count: The number of forward passes of single examples.
        fallbacks: In the order in which they happened.
    """

    evaluation_count: int = 0
    fallbacks: list[Fallback] = field(default_factory=list)

    def add_evaluations(self, count: int) -> None:
        self.evaluation_count += count

    def record_fallback(self, kind: str, action: str, cause: str | BaseException) -> None:
        """Log a fallback as a warning, and keep it for the result."""
        self.fallbacks.append(report_fallback(kind, action, cause))
