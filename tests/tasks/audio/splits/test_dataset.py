import itertools
import os
import re
import sys
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tasks.audio.generated import write_audio
from tasks.audio.generated_layouts import write_clips

from sharpscape import InputError
from sharpscape.tasks.audio.source import AudioSource
from sharpscape.tasks.audio.synthetic import write_scenes
from sharpscape.tasks.datasets.splits.dataset import read_dataset
from sharpscape.tasks.datasets.splits.leaks import Leak
from sharpscape.tasks.datasets.splits.parallel_recordings import MaybeParallelError
from sharpscape.tasks.datasets.splits.partition import Exclusion, Item

HEADER = "file,label,device,location"
ROWS = [
    f"audio/{label}{location}{device}.wav,{label},{device},{label}-{location}"
    for label in ("bus", "café")
    for location in range(10)
    for device in "ab"
]
VALID_TABLE = "\n".join([HEADER, *ROWS]) + "\n"


def read_dataset_from_table(directory, text, **options):
    (directory / "clips.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    return read_dataset(directory, AudioSource(table="clips.csv", **options))


def get_groups(clips):
    return {clip.group for clip in clips}


def test_read_dataset_uses_official_lists_of_real_tau(real_data):
    dataset = read_dataset(real_data("tau2020"), AudioSource())
    assert (len(dataset.train) + len(dataset.valid), len(dataset.test)) == (13_962, 2_968)
    assert dataset.unseen_domains == ["s4", "s5", "s6"]
    assert not get_groups(dataset.valid) & get_groups(dataset.train)
    assert {clip.label for clip in dataset.valid} == set(dataset.classes)
    assert len(dataset.classes) == 10
    assert 0.08 < len(dataset.valid) / 13_962 < 0.12


def test_read_dataset_reads_real_fsdd_by_pattern(real_data):
    source = AudioSource(pattern="{label}_{domain}_{index}.wav", test={"index": range(5)}, unseen=["theo"])
    dataset = read_dataset(real_data("fsdd"), source)
    assert (len(dataset.train), len(dataset.valid), len(dataset.test)) == (2020, 230, 250 + 500)
    assert Counter(clip.domain for clip in dataset.test)["theo"] == 500


def test_read_dataset_keeps_groups_of_real_esc10_together(real_data):
    source = AudioSource(pattern="{label}/{fold}-{group}-{take}.ogg", test={"fold": [5]})
    dataset = read_dataset(real_data("esc10"), source)
    assert (len(dataset.test), len(dataset.classes), dataset.unseen_domains) == (80, 10, [])
    assert not get_groups(dataset.valid) & get_groups(dataset.train)


def test_read_dataset_reads_synthetic_scenes_as_dcase_layout(tmp_path):
    write_scenes(tmp_path, location_count=4, take_count=4)
    dataset = read_dataset(tmp_path, AudioSource())
    assert (len(dataset.classes), dataset.unseen_domains) == (6, ["s4", "s5", "s6"])
    assert all((tmp_path / clip.path).exists() for clip in dataset.train + dataset.test)


def test_read_dataset_reads_class_directories_without_hidden_files(tmp_path):
    write_clips(
        tmp_path, [f"{label}/{index}.{('WAV', 'flac')[index % 2]}" for label in "xy" for index in range(10)]
    )
    write_clips(tmp_path, [".DS_Store", "x/._0.WAV", "x/notes.txt", "__MACOSX/x/0.wav"])
    dataset = read_dataset(tmp_path, AudioSource())
    assert (dataset.classes, len(dataset.train), len(dataset.valid), len(dataset.test)) == (
        ["x", "y"],
        14,
        2,
        4,
    )


def test_read_dataset_reads_class_directories_inside_split_directories(tmp_path):
    write_clips(
        tmp_path,
        [
            f"{split}/{label}/{index}.wav"
            for split in ("Train", "test")
            for label in "xy"
            for index in range(5)
        ],
    )
    dataset = read_dataset(tmp_path, AudioSource())
    assert dataset.classes == ["x", "y"]
    assert [clip.path[:4] for clip in dataset.test] == ["test"] * 10


@pytest.mark.parametrize(
    "text",
    [
        VALID_TABLE.replace(",", "\t"),
        VALID_TABLE.replace(",", ";"),
        VALID_TABLE.replace(",", ", "),
        "\ufeff" + VALID_TABLE.replace("\n", "\r\n"),
        VALID_TABLE.replace("\n", "\n\n,,,\n"),
        "Field recordings, 2026,,\n\n" + VALID_TABLE,
        "File\n" + VALID_TABLE,
        VALID_TABLE.replace(HEADER, "File Name,LABEL,Device,Location"),
        VALID_TABLE.replace("audio/", ".\\audio\\"),
        VALID_TABLE.replace("\n", ",\n"),
        "\n".join([HEADER, *reversed(ROWS)]),
        "\n".join('"' + line.replace(",", '","') + '"' for line in VALID_TABLE.splitlines()),
    ],
)
def test_read_dataset_gives_same_result_for_every_table_dialect(tmp_path, text):
    assert read_dataset_from_table(tmp_path, text) == read_dataset_from_table(tmp_path, VALID_TABLE)


def test_read_dataset_accepts_custom_column_names(tmp_path):
    text = VALID_TABLE.replace(HEADER, "Clip,Scene,device,location")
    assert read_dataset_from_table(
        tmp_path, text, columns={"path": "clip", "label": "Scene"}
    ) == read_dataset_from_table(tmp_path, VALID_TABLE)


def test_read_dataset_excludes_unseen_domain_clips_of_training_groups(tmp_path):
    dataset = read_dataset_from_table(tmp_path, VALID_TABLE, unseen=["b"])
    assert dataset.unseen_domains == ["b"]
    assert not get_groups(dataset.test) & get_groups(dataset.train + dataset.valid)
    assert len(dataset.left_out) == len(dataset.train + dataset.valid) == 16


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 25)), max_size=80), st.floats(0.1, 0.5))
def test_read_dataset_keeps_all_clips_and_whole_groups_given_fraction(tmp_path_factory, clips, fraction):
    clips += [(label, 30 + 5 * label + location) for label in range(3) for location in range(5)]
    lines = [f"{index}.wav,{label},{location}" for index, (label, location) in enumerate(clips)]
    directory = tmp_path_factory.mktemp("cut")
    dataset = read_dataset_from_table(directory, "\n".join(["path,label,group", *lines]), test=fraction)
    splits = dataset.train, dataset.valid, dataset.test
    assert sum(map(len, splits)) == len(clips)
    assert sum(len(get_groups(part)) for part in splits) == len({location for _, location in clips})
    assert len(dataset.classes) == 3


MARKED_TABLE = "path,label,group,split\n" + "".join(
    f"{index}.wav,{'xy'[index % 2]},g{index},train\n" for index in range(10)
)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (MARKED_TABLE + "3.wav,y,h,test", {}, "listed twice, or in two splits: 3.wav"),
        (MARKED_TABLE + "new.wav,z,h,test", {}, "training lacks: z"),
        (
            VALID_TABLE,
            {"test": {"device": ["a"]}},
            "no clips are left for training.* 20 clips that share a group",
        ),
        (MARKED_TABLE + "new.wav,y,h,tset", {}, "'tset' is none of"),
        (MARKED_TABLE + "new.wav,y,h,test", {"test": 0.3}, "already marks its test files"),
        (MARKED_TABLE + "new.wav,y,h,test", {"test": {"group": ["g1"]}}, "already marks its test files"),
        (MARKED_TABLE + "new.wav,Y,h,test", {}, "'Y' and 'y'"),
        (MARKED_TABLE + "new.wav,,h,test", {}, "line 12 .* has no label"),
        (MARKED_TABLE + "new.wav,y,h,test,extra", {}, "line 12 .* more cells"),
        (VALID_TABLE, {"unseen": ["B"]}, "did you mean 'b'"),
        (VALID_TABLE, {"test": {"location": ["moon"]}}, "no file has location moon"),
        (VALID_TABLE, {"test": {"locaton": ["bus-1"]}}, "did you mean 'location'"),
        (VALID_TABLE, {"test": 20}, "the fraction data.test must be less than 1, got 20"),
        (VALID_TABLE, {"columns": {"label": "scene"}}, "no column 'scene'"),
        (VALID_TABLE.replace("label", "what"), {}, "have no label"),
        (VALID_TABLE.encode("cp1252"), {}, "save it again as UTF-8"),
        ("\n".join(ROWS), {}, "no header"),
        (HEADER, {}, "lists no files"),
    ],
)
def test_read_dataset_rejects_invalid_table_with_cause(tmp_path, text, options, message):
    with pytest.raises(InputError, match=message):
        read_dataset_from_table(tmp_path, text, **options)


def test_read_dataset_rejects_file_that_does_not_match_pattern(tmp_path):
    write_clips(tmp_path, ["1_ann_0.wav", "stray.wav"])
    with pytest.raises(InputError, match=r"1 files do not fit .*: stray.wav"):
        read_dataset(tmp_path, AudioSource(pattern="{label}_{domain}_{index}.wav"))


def test_read_dataset_requires_star_for_ambiguous_pattern(tmp_path):
    write_clips(
        tmp_path, [f"street_{kind}_{kind}{index}_a.wav" for kind in ("car", "foot") for index in range(5)]
    )
    with pytest.raises(InputError, match="in several ways"):
        read_dataset(tmp_path, AudioSource(pattern="{class}_{location}_{device}.wav"))
    dataset = read_dataset(tmp_path, AudioSource(pattern="{class*}_{location}_{device}.wav"))
    assert dataset.classes == ["street_car", "street_foot"]
    assert {(clip.group[:3], clip.domain) for clip in dataset.train} == {("car", "a"), ("foo", "a")}


def test_read_dataset_does_not_use_group_column_as_domain(tmp_path):
    dataset = read_dataset_from_table(
        tmp_path, VALID_TABLE.replace("device,location", "take,speaker"), columns={"group": "speaker"}
    )
    assert (dataset.train[0].domain, len(get_groups(dataset.test))) == (None, 4)


def test_read_dataset_rejects_split_directory_without_class_directories(tmp_path):
    write_clips(tmp_path, ["train/cat/0.wav", "train/dog/0.wav", "test/0.wav"])
    with pytest.raises(InputError, match="named for splits.*test/0.wav"):
        read_dataset(tmp_path, AudioSource())


@pytest.mark.parametrize("delimiter", ",\t")
def test_read_dataset_rejects_table_with_unclosed_quote(tmp_path, delimiter):
    rows = [
        ["file", "label", "note"],
        *([f"{index}.wav", "ab"[index % 2], '"Live' if index == 9 else ""] for index in range(30)),
    ]
    (tmp_path / "clips.csv").write_text("A title\n\n" + "\n".join(map(delimiter.join, rows)))
    with pytest.raises(InputError, match="line 13 .* stray quote"):
        read_dataset(tmp_path, AudioSource(table="clips.csv"))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such a name")
def test_read_dataset_rejects_non_utf8_file_name(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / os.fsdecode("café.wav".encode("latin-1"))).touch()
    with pytest.raises(InputError, match="not UTF-8; rename them: 'a/caf"):
        read_dataset(tmp_path, AudioSource())


FOLD_TABLE = "path,label,group,fold\n" + "".join(
    f"{label}{fold}{index}.wav,{label},{label}-{fold}-{index},{fold}\n"
    for label in "xy"
    for fold in (1, 2, 3)
    for index in range(4)
)


@pytest.mark.parametrize(
    ("extra_row", "other_path"),
    [
        ("new.wav,x,x-3-0,1", "x30.wav"),
        ("new.wav,x,x-2-0,1", "x20.wav"),
        ("new.wav,x,x-3-0,2", "x30.wav"),
        ("new.wav,x,x-003-00,1", "x30.wav"),
    ],
)
def test_read_dataset_keeps_given_folds_whole_when_group_spans_two(tmp_path, extra_row, other_path):
    dataset = read_dataset_from_table(
        tmp_path, FOLD_TABLE + extra_row, test={"fold": [3]}, validation={"fold": [2]}
    )
    assert tuple(map(len, dataset.splits.values())) == (8, 8, 8)
    assert list(dataset.left_out.values()) == [Exclusion("new.wav", "group", other_path)]


def test_read_dataset_selects_no_test_clip_from_group_of_marked_validation_clip(tmp_path):
    rows = [f"v{index}.wav,{'xy'[index % 2]},g{index},valid\n" for index in range(6)]
    dataset = read_dataset_from_table(tmp_path, MARKED_TABLE + "".join(rows))
    assert len(dataset.valid) == len(dataset.left_out) == 6
    assert len(dataset.test) == len(dataset.train) == 2


def test_read_dataset_as_listed_keeps_training_clips_and_names_leak(tmp_path):
    (tmp_path / "clips.csv").write_text(MARKED_TABLE + "new.wav,y,g3,test")
    dataset = read_dataset(tmp_path, AudioSource(table="clips.csv"), as_listed=True)
    assert (len(dataset.train), dataset.left_out) == (10, {})
    assert dataset.leaks == [Leak("new.wav", "test", "group", "3.wav", "train")]


def get_take_splits(dataset):
    """Return, for each class and take number, the splits that have it."""
    splits = defaultdict(set)
    for split, clips in dataset.splits.items():
        for clip in clips:
            splits[clip.label, int(re.findall(r"\d+", clip.path)[-1])].add(split)
    return list(splits.values())


@pytest.mark.parametrize(
    ("layout", "source"),
    [
        ("{device}/{label}/{take}.wav", AudioSource(pattern="{domain}/{label}/{index}.wav")),
        ("{label}/{device}_{take}.wav", AudioSource()),
    ],
)
def test_read_dataset_compares_take_numbers_as_numbers(tmp_path, layout, source):
    for device, width in (("phone", 1), ("zoom", 3), ("sony", 4)):
        for label, index in itertools.product(("bus", "tram"), range(12)):
            path = layout.format(device=device, label=label, take=f"{index:0{width}}")
            write_audio(tmp_path / path, np.zeros(80))
    with pytest.raises(MaybeParallelError):
        read_dataset(tmp_path, source)
    splits = get_take_splits(read_dataset(tmp_path, replace(source, parallel=True)))
    assert [len(take_splits) for take_splits in splits] == [1] * 24


def test_read_dataset_compares_group_numbers_as_numbers(tmp_path):
    write_clips(
        tmp_path,
        [f"{label}/{index:0{width}}.wav" for label in "xy" for index in range(20) for width in (1, 3)],
    )
    splits = get_take_splits(read_dataset(tmp_path, AudioSource(pattern="{label}/{group}.wav")))
    assert [len(take_splits) for take_splits in splits] == [1] * 40


def test_read_dataset_keeps_takes_apart_whose_numbers_are_swapped(tmp_path):
    fields = itertools.product("xy", ("phone", "zoom"), range(1, 5), range(1, 5))
    write_clips(tmp_path, ["{}/{}/{}_{:03}.wav".format(*values) for values in fields])
    dataset = read_dataset(tmp_path, AudioSource(pattern="{label}/{domain}/{name}.wav", parallel=True))
    assert len(get_groups(dataset.train + dataset.valid + dataset.test)) == 32


@given(st.lists(st.sets(st.integers(0, 59), min_size=2, max_size=3), max_size=8), st.booleans())
def test_read_dataset_puts_no_copies_or_groups_in_two_splits(tmp_path_factory, index_sets, is_test_given):
    directory = tmp_path_factory.mktemp("copies")
    lines = [f"{index}.wav,{index % 2},g{index // 2},{index // 10}" for index in range(100)]
    (directory / "clips.csv").write_text("\n".join(["path,label,group,fold", *lines]))
    copies = [[f"{index}.wav" for index in indices] for indices in index_sets]
    source = AudioSource(table="clips.csv", test={"fold": [0]} if is_test_given else None)

    dataset = read_dataset(directory, source, copies=copies)

    splits = dataset.splits_by_path
    for paths in copies + [[f"{index}.wav", f"{index + 1}.wav"] for index in range(0, 100, 2)]:
        assert len({splits[path] for path in paths if path in splits}) <= 1
    assert len(set(dataset.paths)) == len(dataset.paths) == 100
    if is_test_given:
        assert len(dataset.test) == 10
    else:
        assert not dataset.left_out


def test_clip_record_has_stored_keys_in_order():
    record = Item("a.wav", "bus", "phone", "lisbon-1", "lisbon").to_record()
    assert list(record) == ["path", "label", "domain", "group", "city"]
    assert list(record.values()) == ["a.wav", "bus", "phone", "lisbon-1", "lisbon"]
