import itertools

import pytest
from tasks.audio.generated_layouts import LAYOUTS, write_clips, write_files

from sharpscape import InputError
from sharpscape.tasks.audio.files.decoding import AUDIO_FILES
from sharpscape.tasks.audio.source import AudioSource
from sharpscape.tasks.datasets.manifests.manifest import (
    find_label_problems,
    find_manifest_problems,
    read_manifest_rows,
)
from sharpscape.tasks.datasets.manifests.patterns import match_pattern

PATHS = [f"{label}/{label}{index}.wav" for label, index in itertools.product(("bell", "rain"), range(3))]
TABLE = "file,label,speaker\n" + "".join(f"{path},{path[:4]},anna\n" for path in PATHS)


@pytest.mark.parametrize(
    "label",
    ["Rain;Speech", "Wind; Hail", "Wind|Hail", "Wind,Hail", "rain, Speech", "Rain+Wind", "['a', 'b']"],
)
def test_find_label_problems_names_combined_label(label):
    (problem,) = find_label_problems([{"label": name} for name in ("Rain", label, label)])
    assert problem.startswith(f"2 files have labels that look like several labels ({label!r})")


def test_find_label_problems_accepts_separators_in_single_labels():
    labels = ["Chicken, rooster", "R&B", "C", "C++", "1,5 m", "001 - Dog bark", "rain"]
    assert find_label_problems([{"label": label} for label in labels]) == []


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("clips.csv", TABLE, "the files are read from the directory names; set data.table"),
        ("lists/test.txt", "bell/bell0.wav 0\n", "it has no header with a column for the files"),
        ("folds.tsv", "id\tfold\nbell0\t1\nrain2\t2\n", "it has no header"),
        ("test.json", '{"test": ["rain\\\\rain1.wav"]}', "it has no header"),
        ("clips.csv", TABLE + "extra.wav,,anna\n", "line 8 of"),
        ("labels.xlsx", "", "only text tables are read; save it as CSV"),
    ],
)
def test_find_manifest_problems_names_unused_table(tmp_path, name, text, reason):
    write_clips(tmp_path, PATHS)
    write_files(tmp_path, {name: text})
    (problem,) = find_manifest_problems(tmp_path, AudioSource())
    assert problem.startswith(f"{name} is not used: {reason}")


def test_find_manifest_problems_ignores_used_and_unrelated_files(tmp_path):
    write_clips(tmp_path, PATHS)
    files = {
        "meta/clips.csv": TABLE,
        "README.txt": PATHS[0],
        "rain/rain0.txt": PATHS[3],
        "ages.csv": "anna,31",
    }
    write_files(tmp_path, files)
    assert find_manifest_problems(tmp_path, AudioSource(table=".\\meta\\clips.csv")) == []


def test_find_manifest_problems_accepts_official_lists_given_pattern(tmp_path):
    root = LAYOUTS["speech_commands"].write(tmp_path)
    assert find_manifest_problems(root, AudioSource(pattern="{label}/{name}.wav")) == []


@pytest.mark.parametrize(
    "columns",
    [
        {"label": "File"},
        {"path": "file", "label": "file"},
        {"label": "speaker", "group": "Speaker"},
        {"domain": "speaker", "group": "speaker"},
    ],
)
def test_read_manifest_rows_rejects_column_named_twice(tmp_path, columns):
    write_files(tmp_path, {"clips.csv": TABLE})
    with pytest.raises(InputError, match="data.columns uses the column '(file|speaker)'.* twice, as the"):
        read_manifest_rows(tmp_path, AudioSource(table="clips.csv", columns=columns))


def test_read_manifest_rows_accepts_one_column_as_domain_and_group_given_test_clips(tmp_path):
    write_files(tmp_path, {"clips.csv": TABLE})
    columns = {"domain": "speaker", "group": "speaker"}
    row = read_manifest_rows(
        tmp_path, AudioSource(table="clips.csv", columns=columns, test={"group": ["anna"]})
    )[0]
    assert (row["domain"], row["group"]) == ("anna", "anna")


def test_count_other_files_counts_only_files_among_clips(tmp_path):
    other_paths = ["audio/bell/a.JPG", "audio/wind/b.jpg", "audio/notes", "audio/.DS_Store", "meta/clips.csv"]
    write_clips(tmp_path, [*(f"audio/{path}" for path in PATHS), *other_paths])
    assert AUDIO_FILES.count_other_files(tmp_path) == {".jpg": 2, "no extension": 1}


@pytest.mark.parametrize(
    ("path", "pattern", "label"),
    [
        ("phone/tram0042.wav", "{label}{index}.wav", "tram"),
        ("phone/0042tram.wav", "{index}{label}.wav", "tram"),
        ("tramA.wav", "{label*}{take}.wav", "tram"),
        ("tram/day1/morning/7.wav", "{label}/**/{name}.wav", "tram"),
        ("tram/7.wav", "{label}/**/{name}.wav", "tram"),
        ("tram/day1/7.wav", "{label}/{name}.wav", "day1"),
    ],
)
def test_match_pattern_extracts_label(path, pattern, label):
    assert match_pattern([path], pattern, AUDIO_FILES.extensions)[0]["label"] == label


def test_source_record_round_trips_with_stored_keys():
    record = {
        "table": "clips.csv",
        "columns": {"label": "scene"},
        "pattern": "{label}.wav",
        "test": {"fold": [5]},
        "validation": 0.3,
        "unseen": ["far"],
        "parallel": True,
        "path": "clips",
        "cache": None,
    }
    for stored_record in (record, record | {"near_duplicates": False}):
        source = AudioSource.from_record(stored_record)
        assert source.near_duplicates == ("near_duplicates" not in stored_record)
        assert source.to_record() == stored_record
