"""The differences between a study's split and the split that the data prescribes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sharpscape.tasks.datasets.manifests.published import Recognition
from sharpscape.tasks.datasets.manifests.split_marks import SplitMarks


@dataclass(frozen=True)
class Deviations:
    official_test_paths: Sequence[str] = ()  # training files that are official test files
    held_out_paths: Sequence[str] = ()  # training files that the user's data marks as test or validation
    marks_origin: str = ""  # the column or directories that mark those
    non_example_paths: Sequence[str] = ()  # files of a published dataset that are used as files


def find_deviations(
    splits: Mapping[str, str],
    recognition: Recognition | None,
    marks: SplitMarks | None,
    overrides_validation: bool,
) -> Deviations:
    """Compare `splits`, which maps paths to splits, with the official splits and with `marks`.

    `overrides_validation` is true if the study file sets `validation`, which replaces the validation marks.
    """
    train_paths = [path for path, split in splits.items() if split == "train"]
    official_splits = recognition.official_splits if recognition else {}
    held_out_splits = ("test",) if overrides_validation else ("test", "valid")
    return Deviations(
        [path for path in train_paths if official_splits.get(path) == "test"],
        [path for path in train_paths if marks and marks.splits[path] in held_out_splits],
        marks.origin if marks else "",
        [path for path in recognition.non_example_paths if path in splits] if recognition else [],
    )
