"""Published datasets, read from a bare directory."""

import itertools
import shutil

import pytest
from tasks.audio.generated_layouts import LAYOUTS, write_clips, write_files

from sharpscape import InputError
from sharpscape.tasks.audio.manifests.recognition import recognize_dataset
from sharpscape.tasks.audio.source import AudioSource
from sharpscape.tasks.datasets.manifests.manifest import find_manifest_problems, read_manifest_rows
from sharpscape.tasks.datasets.splits.dataset import read_dataset

SPEECH_COMMANDS = LAYOUTS["speech_commands"]


def read_fields(root):
    return {row["path"]: (row["label"], row.get("group")) for row in read_manifest_rows(root, AudioSource())}


@pytest.mark.parametrize("prefix", ["", "unpacked/"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_recognize_dataset_reads_classes_and_groups(tmp_path, name, prefix):
    layout = LAYOUTS[name]
    layout.write(tmp_path / prefix)
    assert recognize_dataset(tmp_path).dataset.name == layout.name
    assert read_fields(tmp_path) == {prefix + path: fields for path, fields in layout.clips.items()}
    assert find_manifest_problems(tmp_path, AudioSource()) == []


@pytest.mark.parametrize("name", sorted(LAYOUTS.keys() - {"fsdd"}))
def test_read_dataset_keeps_published_groups_in_one_split(tmp_path, name):
    layout = LAYOUTS[name]
    splits = read_dataset(layout.write(tmp_path), AudioSource()).splits.values()
    group_counts = [len({layout.clips[clip.path][1] for clip in clips}) for clips in splits]
    assert sum(group_counts) == len({group for _, group in layout.clips.values()})


@pytest.mark.parametrize("name", ["tau", "speech_commands", "fsdd"])
def test_recognize_dataset_marks_official_test_clips(tmp_path, name):
    rows = read_manifest_rows(LAYOUTS[name].write(tmp_path), AudioSource())
    assert {row["path"] for row in rows if row["split"] == "test"} == LAYOUTS[name].test_paths


def test_read_dataset_uses_official_split_of_real_fsdd(real_data):
    dataset = read_dataset(real_data("fsdd"), AudioSource())
    assert (len(dataset.test), len(dataset.train + dataset.valid)) == (300, 2700)


def test_read_dataset_keeps_published_groups_given_parallel(tmp_path):
    root = LAYOUTS["esc10"].write(tmp_path)
    assert read_dataset(root, AudioSource(parallel=True)).splits == read_dataset(root, AudioSource()).splits


@pytest.mark.parametrize(
    "transform_text",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n", " \n\n"),
        lambda text: text.replace("go/", ".\\go\\"),
        lambda text: text.replace(".wav", ".flac"),
    ],
)
def test_recognize_dataset_reads_lists_in_any_text_format(tmp_path, transform_text):
    expected = read_manifest_rows(SPEECH_COMMANDS.write(tmp_path), AudioSource())
    write_files(tmp_path, {"testing_list.txt": transform_text(SPEECH_COMMANDS.files["testing_list.txt"])})
    assert read_manifest_rows(tmp_path, AudioSource()) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("go/absent_nohash_0.wav\n", "1 clips that .*testing_list.txt lists are missing: go/absent_nohash_0"),
        (SPEECH_COMMANDS.files["validation_list.txt"], "12 clips are in both lists"),
        ("Test clips\n", "line 1 of .* is 'Test clips'"),
        ("", "lists none of the clips"),
        (None, "without its testing_list.txt"),
    ],
)
def test_recognize_dataset_rejects_invalid_list(tmp_path, text, message):
    path = SPEECH_COMMANDS.write(tmp_path) / "testing_list.txt"
    path.unlink()
    if text is not None:
        path.write_text(text)
    with pytest.raises(InputError, match=message):
        recognize_dataset(tmp_path)


def test_recognize_dataset_names_listed_words_without_directory(tmp_path):
    shutil.rmtree(SPEECH_COMMANDS.write(tmp_path) / "stop")
    assert "Left out 1 listed classes that have no directory: stop." in recognize_dataset(tmp_path).omissions


def test_recognize_dataset_keeps_groups_with_added_class(tmp_path):
    write_clips(SPEECH_COMMANDS.write(tmp_path), ["wake/mine.wav"])
    assert read_fields(tmp_path) == SPEECH_COMMANDS.clips | {"wake/mine.wav": ("wake", "wake/mine.wav")}


def test_recognize_dataset_follows_edited_table(tmp_path):
    layout = LAYOUTS["esc50"]
    lines = layout.files["meta/esc50.csv"].replace("dog", "puppy").splitlines(keepends=True)
    write_files(layout.write(tmp_path), {"meta/esc50.csv": "".join(lines[:41])})
    recognition = recognize_dataset(tmp_path)
    assert {row["label"] for row in recognition.rows} == {"puppy", "crickets"}
    assert recognition.omissions[0].startswith("Left out 20 clips that are not in meta/esc50.csv")


def test_recognize_dataset_keeps_groups_given_reformatted_table(tmp_path):
    layout = LAYOUTS["esc50"]
    table = layout.files["meta/esc50.csv"].replace("False,1000,A", "False,1.000,A")
    write_files(layout.write(tmp_path), {"meta/esc50.csv": table})
    assert read_fields(tmp_path) == layout.clips


def test_recognize_dataset_rejects_table_with_missing_clips(tmp_path):
    shutil.rmtree(LAYOUTS["urbansound8k"].write(tmp_path) / "audio/fold3")
    with pytest.raises(InputError, match="4 clips that .*UrbanSound8K.csv lists are missing: 3000-0-0-0"):
        recognize_dataset(tmp_path)


def test_recognize_dataset_rejects_clip_with_other_name(tmp_path):
    write_clips(LAYOUTS["ravdess"].write(tmp_path), ["Actor_01/extra.wav"])
    with pytest.raises(InputError, match=r"RAVDESS, but 1 clips do not have its file names \(Actor_01/extra"):
        recognize_dataset(tmp_path)


def test_recognize_dataset_omits_second_copy(tmp_path):
    layout = LAYOUTS["ravdess"]
    layout.write(tmp_path)
    layout.write(tmp_path / "Audio_Speech_Actors_01-24")
    assert read_fields(tmp_path) == layout.clips
    assert recognize_dataset(tmp_path).omissions[0].startswith("Left out 40 copies")


@pytest.mark.parametrize("name", ["esc50", "urbansound8k", "ravdess", "crema_d"])
def test_recognize_dataset_keeps_groups_in_class_directories(tmp_path, name):
    clips = {f"{fields[0]}/{path.rpartition('/')[2]}": fields for path, fields in LAYOUTS[name].clips.items()}
    write_clips(tmp_path, clips)
    assert read_fields(tmp_path) == clips


def test_recognize_dataset_rejects_directories_that_divide_classes(tmp_path):
    clips = LAYOUTS["crema_d"].clips
    write_clips(tmp_path, [path.replace("AudioWAV", group) for path, (_, group) in clips.items()])
    with pytest.raises(InputError, match="CREMA-D in directories that are not its classes"):
        read_manifest_rows(tmp_path, AudioSource())


@pytest.mark.parametrize("template", ["{0}/2024-3-15-{1}.wav", "{0}/3_anna_{1}.wav", "{0}/{1}.wav"])
def test_recognize_dataset_ignores_similar_names(tmp_path, template):
    write_clips(tmp_path, itertools.starmap(template.format, itertools.product(("owl", "wren"), range(5))))
    assert recognize_dataset(tmp_path) is None
