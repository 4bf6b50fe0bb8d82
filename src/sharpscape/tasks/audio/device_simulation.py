"""Simulation of recording devices, by convolving a dataset with their impulse responses."""

import csv
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import soundfile
from pydantic import Field
from scipy.signal import oaconvolve

from sharpscape.core.errors import InputError, format_truncated_list
from sharpscape.core.progress import show_progress
from sharpscape.core.validation import PositiveInteger, validate_value
from sharpscape.storage.files import write_atomically
from sharpscape.storage.hashing import compute_fingerprint
from sharpscape.storage.records import read_record, write_record
from sharpscape.storage.serialization import Record
from sharpscape.tasks.audio.files.decoding import Waveform, read_audio_file
from sharpscape.tasks.audio.impulse_responses import (
    MIN_NORM,
    SIMULATION_FILENAME,
    ImpulseResponse,
    compute_response_digest,
    read_impulse_response,
    resample_response,
)
from sharpscape.tasks.datasets.splits.dataset import (
    SplitDataset,
    read_dataset,
    search_copies,
    separate_copies,
)
from sharpscape.tasks.datasets.splits.partition import Item, describe_left_out

logger = logging.getLogger(__name__)

TABLE_FILENAME = "clips.csv"

_ORIGINAL_DEVICE = "original"


class _Job(NamedTuple):
    split: str  # or the fold
    clip: Item
    devices: list[str]  # the first names the unprocessed clip, and the others name impulse responses


def simulate_devices(
    dataset: SplitDataset,
    seen_paths: Sequence[Path],
    unseen_paths: Sequence[Path],
    copy_count: int,
    output_directory: Path,
) -> Counter[str]:
    """Write the simulated clips and their table, and return the number of clips of each device.

    As in DCASE, every clip is also kept as recorded. A test clip is convolved with every impulse response,
    and any other clip with `copy_count` of `seen_paths` in round-robin order. All versions of a clip share
    its split and its group. A clip whose domain is already unseen is only copied, and keeps that domain.
    With folds, the table has each clip's fold in place of a split.
    """
    responses = _read_impulse_responses([*seen_paths, *unseen_paths], dataset.unseen_domains)
    validate_value("--copies", copy_count, Annotated[PositiveInteger, Field(le=max(len(seen_paths), 1))])
    if output_directory.resolve().is_relative_to(dataset.root.resolve()):
        raise InputError(
            f"{output_directory} is inside the recordings and would become part of them; choose another --out"
        )

    seen_devices = [path.stem for path in seen_paths]
    record: Record = {
        "responses": {name: compute_response_digest(response) for name, response in responses.items()}
    }
    if dataset.source.folds:
        record["unseen"] = [*dataset.unseen_domains, *(path.stem for path in unseen_paths)]
        jobs = _plan_folds(dataset, list(responses))
    else:
        jobs = _plan_splits(dataset, list(responses), seen_devices, copy_count)
    _reserve_output_directory(output_directory, jobs, record)
    _write_clips(jobs, responses, dataset.root, output_directory)
    _write_table(jobs, "fold" if dataset.source.folds else "split", output_directory / TABLE_FILENAME)
    return Counter(device for job in jobs for device in job.devices)


def _plan_splits(
    dataset: SplitDataset, all_devices: Sequence[str], seen_devices: Sequence[str], copy_count: int
) -> list[_Job]:
    unseen_domains = dataset.unseen_domains
    dataset = separate_copies(dataset)
    for line in describe_left_out(dataset.count_left_out(), "clips"):
        logger.info("%s", line)
    jobs = []
    for split, clips in dataset.splits.items():
        shuffled_clips = sorted(clips, key=lambda clip: (clip.label, compute_fingerprint(clip.path)))
        for clip_index, clip in enumerate(shuffled_clips):
            if clip.domain and clip.domain in unseen_domains:
                devices = [clip.domain]
            elif split == "test":
                devices = [_ORIGINAL_DEVICE, *all_devices]
            else:
                devices = [_ORIGINAL_DEVICE, *_select_round_robin(seen_devices, copy_count, clip_index)]
            jobs.append(_Job(split, clip, devices))
    return jobs


def _plan_folds(dataset: SplitDataset, all_devices: Sequence[str]) -> list[_Job]:
    """Every clip is a test clip of one fold, and so passes through every device."""
    copies = search_copies(dataset, None)
    jobs = []
    for fold in range(1, (dataset.source.folds or 0) + 1):
        for clip in read_dataset(dataset.root, replace(dataset.source, fold=fold), copies=copies).test:
            if clip.domain and clip.domain in dataset.unseen_domains:
                jobs.append(_Job(str(fold), clip, [clip.domain]))
            else:
                jobs.append(_Job(str(fold), clip, [_ORIGINAL_DEVICE, *all_devices]))
    return jobs


def _read_impulse_responses(
    paths: Sequence[Path], unseen_domains: Sequence[str]
) -> dict[str, ImpulseResponse]:
    """Return the response of each device, which is named by its file's stem."""
    responses = {path.stem: read_impulse_response(path) for path in paths}
    reserved_names = [_ORIGINAL_DEVICE, *unseen_domains]
    distinct_names = {name.casefold() for name in (*reserved_names, *responses)}
    if not paths or len(distinct_names) != len(reserved_names) + len(paths):
        raise InputError(
            "pass impulse responses with --seen and --unseen; their file names must differ from each other "
            f"and from {format_truncated_list(map(repr, reserved_names))}"
        )
    return responses


def _select_round_robin(devices: Sequence[str], copy_count: int, clip_index: int) -> list[str]:
    if not devices:
        return []
    return [devices[(clip_index * copy_count + offset) % len(devices)] for offset in range(copy_count)]


def _reserve_output_directory(directory: Path, jobs: Sequence[_Job], record: Record) -> None:
    """Raise `InputError` unless `directory` is new, empty, or the output of the same jobs."""
    digest = compute_fingerprint([[job.split, job.clip.path, job.devices] for job in jobs])
    marker_path = directory / SIMULATION_FILENAME
    is_occupied = directory.is_dir() and any(directory.iterdir())
    if is_occupied and not (marker_path.exists() and read_record(marker_path)["plan"] == digest):
        raise InputError(f"{directory} contains other files; choose another --out")
    write_record(marker_path, {"plan": digest} | record)


def _write_clips(
    jobs: Sequence[_Job], responses: Mapping[str, ImpulseResponse], root: Path, output_directory: Path
) -> None:
    @cache
    def get_response(device: str, sample_rate: int) -> Waveform:
        return resample_response(responses[device], sample_rate)

    def write_versions(job: _Job) -> None:
        samples, sample_rate = read_audio_file(root / job.clip.path)
        versions = [samples]
        for device in job.devices[1:]:
            versions.append(_apply_impulse_response(samples, get_response(device, sample_rate)))
        # One gain for all versions prevents clipping and keeps their levels equal.
        peak = max(1, *(np.abs(version).max() for version in versions))
        for device, version in zip(job.devices, versions, strict=True):
            with write_atomically(output_directory / _get_output_path(job.clip, device)) as partial_path:
                soundfile.write(partial_path, version / peak, sample_rate, "PCM_24", format="FLAC")

    with ThreadPoolExecutor() as pool, show_progress("Simulating devices") as report_progress:
        for finished_count, _ in enumerate(pool.map(write_versions, jobs), 1):
            report_progress(finished_count, len(jobs))


def _apply_impulse_response(samples: Waveform, response: Waveform) -> Waveform:
    """Convolve, then restore the clip's alignment and energy, so that only its spectrum differs."""
    delay = int(np.abs(response).argmax())
    convolved = oaconvolve(samples, response)[delay : delay + len(samples)]
    return convolved * np.float32(np.linalg.norm(samples) / max(float(np.linalg.norm(convolved)), MIN_NORM))


def _write_table(jobs: Sequence[_Job], split_heading: str, path: Path) -> None:
    with write_atomically(path) as partial_path, partial_path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "domain", "group", split_heading, "source_domain", "city"])
        for split, clip, devices in jobs:
            group = clip.group or clip.path
            writer.writerows(
                [_get_output_path(clip, device), clip.label, device, group, split, clip.domain, clip.city]
                for device in devices
            )


def _get_output_path(clip: Item, device: str) -> str:
    """Return DEVICE/PATH.flac, without any component that would leave the output directory."""
    parts = [
        part
        for path in map(Path, (device, clip.path))
        for part in path.parts
        if part not in ("..", path.anchor)
    ]
    return "/".join(parts) + ".flac"
