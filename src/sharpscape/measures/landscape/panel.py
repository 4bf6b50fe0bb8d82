"""The data that the plotting modules need of a surface, so that they do not import `Surface`."""

from dataclasses import dataclass

import numpy as np

from sharpscape.core.arrays import Floats
from sharpscape.measures.landscape.config import SurfaceKind
from sharpscape.measures.landscape.disc_maximum import DiscMaximum


@dataclass(frozen=True, eq=False)
class Panel:
    """One surface in a figure.

    Attributes:
        name: The title, or the legend entry of a line.
        kind: How the directions were chosen.
        axis_labels: The label of each axis.
        alpha: α of every point. It has one dimension on a line and two on a plane, like the next three.
        beta: β of every point.
        loss: The loss, which is NaN where it is not computed yet.
        values: The plotted quantity: the loss, or the accuracy in percent.
        stderr: The standard errors of `values`, if they are known.
        path: The (α, β) of each checkpoint.
        disc_maximum: The maximum to mark, with its disc.
    """

    name: str
    kind: SurfaceKind
    axis_labels: list[str]
    alpha: Floats
    beta: Floats
    loss: Floats
    values: Floats
    stderr: Floats | None
    path: Floats | None
    disc_maximum: DiscMaximum | None

    @property
    def is_line(self) -> bool:
        return self.loss.ndim == 1

    @property
    def trajectory(self) -> Floats | None:
        """The points to connect, if the checkpoints are in the order of training."""
        return self.path if self.kind == "trajectory" else None

    def get_labeled_points(self) -> dict[str, Floats]:
        """Return the (α, β) of the checkpoints that a plane's figure names."""
        if self.path is None:
            return {}
        if self.kind == "trajectory":
            return {"model": np.zeros(2), "start": self.path[0]}
        return {"model": np.zeros(2), "first": self.path[1], "second": self.path[2]}

    def get_camera_signs(self) -> tuple[int, int]:
        """Return the signs of α and β at the corner from which a 3D figure is viewed.

        With checkpoints it is the lowest corner, so that the surface rises behind them and hides none.
        """
        corner_values = self.values[[0, -1]][:, [0, -1]]
        if self.path is None or np.isnan(corner_values).any():
            return 1, -1
        alpha_index, beta_index = np.unravel_index(corner_values.argmin(), (2, 2))
        return 2 * int(alpha_index) - 1, 2 * int(beta_index) - 1
