"""The precondition of the measures that divide a rise in loss by 1 + L(θ*)."""

from sharpscape.core.errors import InputError


def require_loss_above_minus_one(loss: float) -> None:
    if loss <= -1:
        raise InputError(
            f"sharpness divides by 1 + loss, so it needs a loss above -1, got {loss:.3g}; add a constant"
        )
