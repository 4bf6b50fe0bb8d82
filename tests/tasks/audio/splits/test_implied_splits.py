"""The splits, groups and copies that the data implies, whatever pattern or table reads it."""

import itertools

import pytest
from tasks.audio.generated_layouts import LAYOUTS, write_clips, write_files

from sharpscape import InputError
from sharpscape.tasks.audio.source import AudioSource
from sharpscape.tasks.datasets.splits.dataset import read_dataset
from sharpscape.tasks.datasets.splits.format_variants import list_format_variants

SPEECH_COMMANDS = LAYOUTS["speech_commands"]
NOISE_PATH = "_background_noise_/pink_noise.wav"


def get_paths(clips):
    return {clip.path for clip in clips}


def write_table(root, header, rows):
    write_files(root, {"clips.csv": "\n".join([header, *rows])})


def write_marked_table(root, header, format_row):
    """List 30 clips, of which the first 6 are for testing and the next 4 for validation."""
    splits = ["Test"] * 6 + ["val"] * 4 + ["train"] * 20
    write_table(root, header, [format_row(index, split) for index, split in enumerate(splits)])


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("speech_commands", AudioSource(pattern="{label}/{group*}_{part3}.wav")),
        ("speech_commands", AudioSource(pattern="{label}/{speaker_id}_nohash_{index}.wav")),
        ("speech_commands", AudioSource(table="clips.csv")),
        ("fsdd", AudioSource(pattern="{label}_{domain}_{part3}.wav", parallel=False)),
        ("fsdd", AudioSource(table="clips.csv", parallel=False)),
        ("tau", AudioSource(table="meta.csv")),
        ("tau", AudioSource(pattern="{label}-{name*}.wav")),
    ],
)
def test_read_dataset_uses_official_splits_given_pattern_or_table(tmp_path, name, source):
    layout = LAYOUTS[name]
    labels = {path: label for path, (label, _) in layout.clips.items()}
    if layout is SPEECH_COMMANDS:
        labels[NOISE_PATH] = "noise"
    write_table(layout.write(tmp_path), "file,label", map(",".join, labels.items()))
    dataset = read_dataset(tmp_path, source)
    assert get_paths(dataset.test) == layout.test_paths
    assert set(dataset.paths) == layout.clips.keys()


def test_read_dataset_uses_official_split_given_class_directories(tmp_path):
    paths = [path.replace("recordings", label) for path, (label, _) in LAYOUTS["fsdd"].clips.items()]
    write_clips(tmp_path, paths)
    test_paths = get_paths(read_dataset(tmp_path, AudioSource(parallel=False)).test)
    assert test_paths == {path for path in paths if path.endswith(("_0.wav", "_4.wav"))}


def test_read_dataset_finds_official_test_clips_in_renamed_directory(tmp_path):
    (SPEECH_COMMANDS.write(tmp_path) / "go").rename(tmp_path / "unknown")
    test_paths = get_paths(read_dataset(tmp_path, AudioSource(pattern="{label}/{name}.wav")).test)
    assert test_paths == {path.replace("go/", "unknown/") for path in SPEECH_COMMANDS.test_paths}


def test_read_dataset_omits_clips_in_no_official_list(tmp_path):
    extra_row = "audio/bus-lisbon-999-1-a.wav\tbus\tlisbon-999\ta\n"
    write_files(LAYOUTS["tau"].write(tmp_path), {"meta.csv": LAYOUTS["tau"].files["meta.csv"] + extra_row})
    dataset = read_dataset(tmp_path, AudioSource(table="meta.csv"))
    assert set(dataset.paths) == LAYOUTS["tau"].clips.keys()
    assert "Left out 1 files that are in no official split" in dataset.notes[-1]


@pytest.mark.parametrize("pattern", [None, "{label}/{name}.wav"])
def test_read_dataset_honors_test_setting_and_names_official_test_clips(tmp_path, pattern):
    dataset = read_dataset(SPEECH_COMMANDS.write(tmp_path), AudioSource(pattern=pattern, test=0.1))
    assert len(dataset.test) == 4
    trained_paths = get_paths(dataset.train) & SPEECH_COMMANDS.test_paths
    assert set(dataset.deviations.official_test_paths) == trained_paths != set()


def test_read_dataset_holds_out_fraction_given_only_official_test_clips(tmp_path):
    write_clips(tmp_path, [f"{digit}_theo_{index}.wav" for digit in "07" for index in range(5)])
    assert len(read_dataset(tmp_path, AudioSource(pattern="{label}_{domain}_{index}.wav")).test) == 2


def test_read_dataset_uses_published_groups_given_pattern_without_groups(tmp_path):
    layout = LAYOUTS["esc10"]
    dataset = read_dataset(layout.write(tmp_path), AudioSource(pattern="{label}/{name}.ogg"))
    assert dataset.splits == read_dataset(tmp_path, AudioSource()).splits


def test_read_dataset_keeps_actors_in_every_split_given_as_domains(tmp_path):
    source = AudioSource(pattern="{domain}_{sentence}_{label}_{level}.wav", parallel=False)
    write_clips(tmp_path, LAYOUTS["crema_d"].clips)
    dataset = read_dataset(tmp_path, source)
    assert (dataset.train[0].group, dataset.unseen_domains) == (None, [])


@pytest.mark.parametrize(
    ("header", "template"),
    [
        ("file,label,usage", "{0}.wav,{1},{2}"),
        ("file,label", "{2}/{0}.wav,{1}"),
        ("file,label", "audio/{1}/{2}/{0}.wav,{1}"),
        ("file,label", "{3}{2}/{0}.wav,{1}"),
    ],
)
def test_read_dataset_uses_marks_in_any_column_or_directory_level(tmp_path, header, template):
    write_marked_table(
        tmp_path, header, lambda index, split: template.format(index, index % 2, split, "deep/" * (index % 3))
    )
    dataset = read_dataset(tmp_path, AudioSource(table="clips.csv"))
    assert sorted(int(clip.path.rpartition("/")[2][:-4]) for clip in dataset.test) == list(range(6))
    assert len(dataset.valid) == 4


def test_read_dataset_accepts_test_setting_that_selects_marked_clips(tmp_path):
    write_marked_table(tmp_path, "file,label,usage", lambda index, split: f"{index}.wav,{index % 2},{split}")
    dataset = read_dataset(tmp_path, AudioSource(table="clips.csv", test={"usage": ["Test"]}))
    assert dataset.splits == read_dataset(tmp_path, AudioSource(table="clips.csv")).splits


def test_read_dataset_rejects_columns_that_mark_different_splits(tmp_path):
    write_marked_table(
        tmp_path,
        "file,label,first,second",
        lambda index, split: f"{index}.wav,{index % 2},{split},{'test' if index > 20 else 'train'}",
    )
    with pytest.raises(InputError, match="the field first and the field second mark different splits"):
        read_dataset(tmp_path, AudioSource(table="clips.csv"))


def test_read_dataset_does_not_treat_classes_as_splits(tmp_path):
    write_clips(tmp_path, [f"{label}/{index}.wav" for label in ("train", "test") for index in range(10)])
    assert read_dataset(tmp_path, AudioSource(pattern="{label}/{name}.wav")).classes == ["test", "train"]


def test_read_dataset_uses_split_directories_around_published_dataset(tmp_path):
    clips = LAYOUTS["ravdess"].clips
    paths = [f"{'test' if actor < '04' else 'train'}/{path}" for path, (_, actor) in clips.items()]
    write_clips(tmp_path, paths)
    assert get_paths(read_dataset(tmp_path, AudioSource()).test) == {path for path in paths if "test" in path}


@pytest.mark.parametrize(
    ("paths", "is_linked"),
    [
        (["wave/x.mp3", "wave/x.wav"], True),
        (["mp3/a/x.mp3", "wav/a/x.wav"], True),
        (["AudioMP3/x.mp3", "AudioWAV/x.WAV"], True),
        (["a/mp3s/x.mp3", "a/x.flac"], True),
        (["a/x.mp3", "b/x.wav"], False),
        (["a/x.1.mp3", "a/x.2.wav"], False),
        (["wav/x.wav", "x.wav", "y.mp3"], False),
    ],
)
def test_list_format_variants_links_paths_that_differ_only_in_format(paths, is_linked):
    assert list_format_variants(paths) == ([paths] if is_linked else [])


def test_read_dataset_keeps_format_variants_in_one_split(tmp_path):
    stems = list(itertools.starmap("{}/{}".format, itertools.product("ab", range(12))))
    write_clips(tmp_path, [stem + extension for stem in stems for extension in (".wav", ".mp3")])
    splits = read_dataset(tmp_path, AudioSource()).splits_by_path
    assert [splits[f"{stem}.wav"] for stem in stems] == [splits[f"{stem}.mp3"] for stem in stems]
