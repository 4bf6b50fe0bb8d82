"""The layout of TAU 2022, whose clips are seconds of TAU 2020's, and DCASE 2024's training subsets."""

import pandas as pd
import pytest

from sharpscape import InputError
from sharpscape.tasks.audio.source import AudioSource
from sharpscape.tasks.datasets.splits.dataset import read_dataset


def write_list(table, path):
    path.parent.mkdir(exist_ok=True)
    table.to_csv(path, sep="\t", index=False)


@pytest.fixture
def lists(tmp_path):
    """Generated lists of 12 locations, each with one recording of ten clips on each of its devices."""
    rows = [
        (
            f"audio/{scene}-lisbon-{location}-{location}0-{second}-{device}.wav",
            scene,
            f"lisbon-{location}",
            device,
        )
        for location, scene in enumerate(["bus", "metro_station"] * 6)
        for device in (["a", "b"] if location < 10 else ["a", "b", "s4"])
        for second in range(10)
    ]
    table = pd.DataFrame(rows, columns=["filename", "scene_label", "identifier", "source_label"])
    write_list(table, tmp_path / "meta.csv")
    train, test = table.iloc[:200, :2], table.iloc[200:, :2]
    write_list(train, tmp_path / "evaluation_setup/fold1_train.csv")
    write_list(test, tmp_path / "evaluation_setup/fold1_evaluate.csv")
    return train, test


def test_subset_replaces_training_list_and_keeps_test_list(tmp_path, lists):
    train, test = lists
    write_list(train[::4], tmp_path / "split25.csv")
    dataset = read_dataset(tmp_path, AudioSource(subset="split25.csv"))
    assert {clip.path for clip in dataset.train + dataset.valid} == set(train[::4]["filename"])
    assert {clip.path for clip in dataset.test} == set(test["filename"])
    assert {clip.group for clip in dataset.train}.isdisjoint(clip.group for clip in dataset.valid)
    assert dataset.unseen_domains == ["s4"]


def test_subset_that_lists_test_clip_is_rejected(tmp_path, lists):
    write_list(pd.concat(lists)[190:201], tmp_path / "split5.csv")
    with pytest.raises(InputError, match="1 files that split5.csv lists are not among the training files"):
        read_dataset(tmp_path, AudioSource(subset="split5.csv"))
