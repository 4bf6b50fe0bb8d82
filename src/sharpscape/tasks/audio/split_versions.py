"""Which split of the recordings a study or a stored run has.

A study that release 0.1.0 began keeps that release's split for as long as its runs were trained on it. Only
the runs record this: each has the version of its split in origin.json, and its files' digests in heard.json.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from sharpscape.core.errors import InputError
from sharpscape.core.progress import show_progress
from sharpscape.results.run_artifacts import (
    LEARNED_SPLITS,
    OriginRecord,
    SplitDigests,
    find_source_run,
    read_inherited_digests,
    read_training_digests,
)
from sharpscape.results.run_directory import RunDirectory, StudyDirectory
from sharpscape.results.schema import DEFAULT_TASK
from sharpscape.storage.serialization import Record
from sharpscape.tasks.audio.feature_cache import compute_file_digest, list_corrupt_paths, load_features
from sharpscape.tasks.audio.features import FeatureExtractor
from sharpscape.tasks.audio.splits.legacy_split import annotate_leaks, read_legacy_dataset, read_legacy_rows
from sharpscape.tasks.data import AS_LISTED_KEY
from sharpscape.tasks.datasets.manifests.manifest import read_manifest_rows
from sharpscape.tasks.datasets.manifests.source import Source
from sharpscape.tasks.datasets.splits.dataset import SplitDataset, read_dataset, separate_copies
from sharpscape.tasks.datasets.splits.partition import make_item

_VERSION_KEY = "split_version"  # in origin.json

_LEGACY_VERSION = 1  # also that of an origin.json without the key
_CURRENT_VERSION = 2


@dataclass(frozen=True)
class LegacyRuns:
    """The runs with a split of release 0.1.0 that a study contains or starts from."""

    study_runs: Sequence[RunDirectory]
    source_runs: Sequence[RunDirectory]
    weights_paths: Sequence[Path]  # all that the study starts from or measures

    def __bool__(self) -> bool:
        return bool(self.study_runs or self.source_runs)

    def were_trained_on(self, digests: SplitDigests) -> bool:
        """Return whether `digests` are those of the training and validation files of any of the runs."""
        # A run's digests include those of the run that it was fine-tuned from.
        expected_digests = [
            {split: digests[split] | inherited[split] for split in LEARNED_SPLITS}
            for inherited in map(read_inherited_digests, (None, *self.weights_paths))
        ]
        if any(stored in expected_digests for stored in _iterate_readable_digests(self.study_runs)):
            return True
        return any(
            all(digests[split] <= stored[split] for split in LEARNED_SPLITS)
            for stored in _iterate_readable_digests(self.source_runs)
        )


def find_legacy_runs(study: StudyDirectory | None, weights_paths: Sequence[Path]) -> LegacyRuns:
    study_runs = study.find_runs() if study else []
    source_runs = dict.fromkeys(filter(None, map(find_source_run, weights_paths)))
    return LegacyRuns(
        list(filter(_is_legacy_run, study_runs)), list(filter(_is_legacy_run, source_runs)), weights_paths
    )


def read_provisional_dataset(root: Path, source: Source, as_listed: bool, runs: LegacyRuns) -> SplitDataset:
    """Return the split as far as it is known without decoding audio, which may still move files."""
    if runs and not (source.folds or source.subset):
        with suppress(InputError):
            return read_legacy_dataset(root, source, as_listed)
    return read_dataset(root, source, as_listed)


def finalize_legacy_split(
    provisional: SplitDataset, runs: LegacyRuns, features: FeatureExtractor, cache_directory: Path
) -> SplitDataset:
    """Return the legacy split with its leaks if `runs` were trained on it, or else one without leaks."""

    def read_current_dataset() -> SplitDataset:
        dataset = read_dataset(provisional.root, provisional.source, provisional.as_listed)
        return separate_copies(dataset, cache_directory)

    current = None
    with suppress(InputError):  # raised again below, unless the legacy split is kept
        current = read_current_dataset()
    paths = list(provisional.splits_by_path)
    # The files are hashed through the feature cache, which the study needs anyway.
    with show_progress("Computing features") as report_progress:
        legacy_features = load_features(
            provisional.root, paths, features, cache_directory, report_progress, allow_corrupt=True
        )
    if (
        current is not None
        and current.splits == provisional.splits
        and not list_corrupt_paths(legacy_features)
    ):
        return current
    learned_clips = {split: provisional.splits[split] for split in LEARNED_SPLITS}
    if provisional.source.validation == "test":
        learned_clips["valid"] = provisional.test
    file_digests = {path: entry.file_digest for path, entry in legacy_features.entries.items()}
    digests = {split: {file_digests[clip.path] for clip in clips} for split, clips in learned_clips.items()}
    if runs.were_trained_on(digests):
        return annotate_leaks(provisional, cache_directory)
    return current or read_current_dataset()


def build_origin_entries(dataset: SplitDataset) -> Record:
    """Return the entries of origin.json from which `read_run_dataset` repeats the split."""
    return {
        AS_LISTED_KEY: dataset.as_listed,
        _VERSION_KEY: _LEGACY_VERSION if dataset.is_legacy else _CURRENT_VERSION,
    }


def read_run_dataset(origin: OriginRecord, root: Path, source: Source, cache_directory: Path) -> SplitDataset:
    """Return the clips in `root`, split by the rules that a run's study followed."""
    as_listed = origin.task_settings[AS_LISTED_KEY]
    if _has_legacy_split(origin):
        return read_legacy_dataset(root, source, as_listed)
    return separate_copies(read_dataset(root, source, as_listed), cache_directory)


def recover_run_dataset(run: RunDirectory, root: Path, source: Source) -> SplitDataset:
    """Find a run's training and validation clips by their digests, after clips were added or removed.

    Nothing stored identifies its test clips, unless they also served for validation.
    """
    stored_digests = read_training_digests(run)
    is_legacy = _is_legacy_run(run)
    read_rows = read_legacy_rows if is_legacy else read_manifest_rows
    clips = sorted(make_item(row) for row in read_rows(root, source) if (root / row["path"]).is_file())
    digests = {clip: compute_file_digest(root / clip.path) for clip in clips}
    train = [clip for clip in clips if digests[clip] in stored_digests["train"]]
    valid = [clip for clip in clips if digests[clip] in stored_digests["valid"]]
    if not train or not {clip.label for clip in valid} <= {clip.label for clip in train}:
        raise InputError(f"{root} lacks the training clips of {run.path}")
    dataset = SplitDataset(
        train, valid, [], {}, root=root, source=source, as_listed=False, is_legacy=is_legacy
    )
    return replace(dataset, valid=[], test=valid) if source.validation == "test" else dataset


def _has_legacy_split(origin: OriginRecord) -> bool:
    return origin.task_settings.get(_VERSION_KEY, _LEGACY_VERSION) == _LEGACY_VERSION


def _is_legacy_run(run: RunDirectory) -> bool:
    try:
        origin = OriginRecord.read(run)
    except FileNotFoundError, InputError:
        return False
    return origin.task == DEFAULT_TASK and _has_legacy_split(origin)


def _iterate_readable_digests(runs: Iterable[RunDirectory]) -> Iterator[SplitDigests]:
    for run in runs:
        with suppress(InputError):
            yield read_training_digests(run)
