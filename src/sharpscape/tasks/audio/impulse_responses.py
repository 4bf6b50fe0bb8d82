"""Files of microphones' impulse responses, and the record of those that simulated a dataset."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import soxr

from sharpscape.core.errors import InputError
from sharpscape.storage.records import read_record
from sharpscape.storage.serialization import Record
from sharpscape.tasks.audio.files.decoding import Waveform, read_audio_file

SIMULATION_FILENAME = ".simulation.json"  # in the output directory of `data simulate`
MIN_NORM = 1e-30  # of a filtered clip; avoids a division by zero for a silent one


class ImpulseResponse(NamedTuple):
    samples: Waveform
    sample_rate: int


def read_impulse_response(path: Path) -> ImpulseResponse:
    response = ImpulseResponse(*read_audio_file(path))
    if not response.samples.any():
        raise InputError(f"the impulse response {path.stem} is silent")
    return response


def resample_response(response: ImpulseResponse, sample_rate: int) -> Waveform:
    if response.sample_rate == sample_rate:
        return response.samples
    return soxr.resample(response.samples, response.sample_rate, sample_rate)


def compute_response_digest(response: ImpulseResponse) -> str:
    return hashlib.sha256(response.samples.tobytes()).hexdigest()


def read_simulation_record(data_directory: Path) -> Record:
    """Return what `data simulate` stored, if it wrote the directory.

    "responses" has each device's digest and, with folds, "unseen" lists devices. Release 0.1.0 has neither.
    """
    path = data_directory / SIMULATION_FILENAME
    return read_record(path) if path.is_file() else {}
