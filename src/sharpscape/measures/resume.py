"""What the resume files of all measures share: the check that a file belongs to the current call."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sharpscape.core.errors import InputError
from sharpscape.engine.session import EngineSession
from sharpscape.storage.hashing import compute_fingerprint
from sharpscape.storage.serialization import Record, to_json_value
from sharpscape.storage.tensor_files import compute_weights_digest

SAVE_INTERVAL_SECONDS = 2.0  # about the work that a kill loses
PROBE_EXAMPLE_COUNT = 16  # examples whose losses at θ* identify the data and the loss function

# Allowances for rounding on another device or with another batch size (empirical).
_PROBE_RELATIVE_TOLERANCE = 1e-3
_PROBE_ABSOLUTE_TOLERANCE = 1e-6


def compute_session_identity(session: EngineSession, options: Sequence[object]) -> str:
    """Return the hash of the weights, the measure's `options` and the way that the model is run."""
    weights_digest = compute_weights_digest(session.weights.center | dict(session.model.named_buffers()))
    identity = [weights_digest, *options]
    profile_identity = session.profile.get_identity()
    if session.weights.is_partial:
        profile_identity["selected"] = session.weights.selected_names
    if profile_identity:
        identity.append(profile_identity)
    return compute_fingerprint(to_json_value(identity))


def require_same_inputs(path: Path, stored: Record, current: Record) -> None:
    """Raise `InputError` unless the records agree in "identity", "data" and the losses in "probe".

    "data" is a digest of the examples, or None if they are not in memory.
    """
    if stored.get("identity") != current["identity"]:
        raise create_mismatch_error(path, "its weights, options, precision or batches differ")
    if stored.get("data") and current["data"] and stored["data"] != current["data"]:
        raise create_mismatch_error(path, "its examples differ")
    stored_losses = np.array(stored.get("probe", ()), float)
    current_losses = np.array(current["probe"], float)
    if stored_losses.shape != current_losses.shape or not np.allclose(
        stored_losses, current_losses, _PROBE_RELATIVE_TOLERANCE, _PROBE_ABSOLUTE_TOLERANCE
    ):
        raise create_mismatch_error(path, "the losses of some examples differ")


def create_mismatch_error(path: Path, difference: str, content_name: str = "measurement") -> InputError:
    return InputError(
        f"{path} holds a {content_name} of another model, data or settings ({difference}); "
        "pass another out, or delete the file"
    )
