import itertools
import re
import shlex
import zlib
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import run_command, write_tone
from tasks.audio.generated_layouts import LAYOUTS, write_clips, write_files
from typer.testing import CliRunner

from sharpscape import InputError
from sharpscape.cli.main import app
from sharpscape.study.config import read_study
from sharpscape.tasks.audio.source import AudioSource
from sharpscape.tasks.datasets.manifests.discovery import choose_source
from sharpscape.tasks.datasets.splits.dataset import read_dataset

STUDY_FILE = Path("new/study.toml")
ROOT = Path("data")
CLASS_PATHS = [f"{label}/{label}{index}.wav" for label in ("bell", "rain") for index in range(10)]
DEVICE_PATHS = [
    f"{device}/{label}/{device}{label}{index}x.wav"
    for device, label, index in itertools.product(("galaxy", "pixel", "zoom"), ("cough", "speech"), range(8))
]
FLAT_PATHS = [f"audio/{index}.wav" for index in range(20)]


@pytest.fixture(autouse=True)
def _use_temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_data(paths, files=None):
    write_clips(ROOT, paths, with_audio=True)
    write_files(ROOT, files or {})


def invoke_init(*options, answer=None):
    return CliRunner().invoke(app, ["init", str(ROOT), "--out", str(STUDY_FILE), *options], input=answer)


def read_written_dataset():
    source = read_study(STUDY_FILE).task.data
    return read_dataset(Path(source.path), source)


def run_init(*options, root=ROOT):
    """Run `init`, and return the dataset that the written study file reads."""
    run_command("init", root, "--out", STUDY_FILE, *options)
    return read_written_dataset()


def list_candidates():
    """Run `init`, which must fail, and return the options that it lists, keyed by their classes."""
    result = invoke_init()
    assert isinstance(result.exception, InputError)
    assert not STUDY_FILE.exists()
    matches = re.findall(r"\d\. (.*) for the classes (.*)", result.stderr)
    return {classes: shlex.split(options) for options, classes in matches}


def format_table(header, format_row):
    return "\n".join([header, *map(format_row, range(len(FLAT_PATHS)))])


def count_takes_in_splits(dataset, get_take):
    """Sum the distinct takes of each split. A take that is in two splits counts twice."""
    return sum(len({get_take(clip.path) for clip in clips}) for clips in dataset.splits.values())


@pytest.mark.parametrize("name", LAYOUTS)
def test_init_writes_official_splits_of_published_dataset(name):
    layout = LAYOUTS[name]
    dataset = run_init(root=layout.write(ROOT, with_audio=True))
    clips = dataset.train + dataset.valid + dataset.test
    assert {clip.path: (clip.label, clip.group) for clip in clips} == layout.clips
    if layout.test_paths:
        assert {clip.path for clip in dataset.test} == layout.test_paths
    assert not ({clip.group for clip in dataset.test} - {None}) & {clip.group for clip in dataset.train}
    assert f"# Recognized {layout.name}:" in STUDY_FILE.read_text()


def test_init_recognizes_dataset_given_its_table():
    layout = LAYOUTS["urbansound8k"]
    dataset = run_init("--table", "metadata/UrbanSound8K.csv", root=layout.write(ROOT, with_audio=True))
    assert {clip.path for clip in dataset.test} == layout.test_paths


def test_init_uses_official_split_of_real_fsdd(real_data):
    dataset = run_init(root=real_data("fsdd"))
    assert (len(dataset.classes), len(dataset.test), read_study(STUDY_FILE).task.features.rate) == (
        10,
        300,
        8000,
    )


def test_init_uses_last_fold_of_real_esc10(real_data):
    dataset = run_init(root=real_data("esc10"))
    assert [Path(clip.path).name[0] for clip in dataset.test] == ["5"] * 80
    assert all(clip.group == clip.path.split("-")[-2] for clip in dataset.train)


def test_init_writes_runnable_study():
    write_data(CLASS_PATHS)
    run_init()
    assert len(run_command("study", STUDY_FILE, "--dry-run")["runs"]) == 8


def test_init_rejects_existing_file():
    write_data(CLASS_PATHS)
    write_files(Path(), {STUDY_FILE: "mine"})
    with pytest.raises(InputError, match="exists"):
        run_init()
    assert STUDY_FILE.read_text() == "mine"


@pytest.mark.parametrize("template", ["{0}/{1}.wav", "audio/{0}/take {1}.WAV"])
def test_init_accepts_top_directory_as_class(template):
    classes = ['a"b', "bus", "çay"]
    write_data(list(itertools.starmap(template.format, itertools.product(classes, range(6)))))
    assert run_init().classes == classes


@pytest.mark.parametrize("prefix", ["", "audio/"])
def test_init_uses_split_directories(prefix):
    write_data([f"{prefix}{split}/{path}" for split in ("train", "test") for path in CLASS_PATHS])
    assert {clip.path for clip in run_init().test} == {f"{prefix}test/{path}" for path in CLASS_PATHS}


def test_init_lists_candidates_without_terminal():
    write_data(DEVICE_PATHS)
    candidates = list_candidates()
    assert list(candidates) == ["galaxy, pixel, zoom", "cough, speech"]
    dataset = run_init(*candidates["cough, speech"])
    assert (dataset.classes, dataset.unseen_domains) == (["cough", "speech"], ["galaxy"])


def test_init_asks_for_class_on_terminal(monkeypatch):
    monkeypatch.setattr("sharpscape.cli.data._is_interactive", lambda: True)
    write_data(DEVICE_PATHS)
    assert isinstance(invoke_init(answer="").exception, InputError)
    assert invoke_init(answer="7\n2\n").exit_code == 0
    assert read_written_dataset().classes == ["cough", "speech"]


def test_init_does_not_accept_class_joined_with_device():
    fields = itertools.product(("dog_bark", "rain"), ("zoom_h4n", "iphone"), range(6))
    write_data(list(itertools.starmap("{}_{}_{}.wav".format, fields)))
    assert list_candidates()


@pytest.mark.parametrize(
    ("template", "extra_paths", "expected_classes"),
    [
        ("{0}/{1}_{2}_take{3}.wav", [], "bus, street_traffic"),
        ("{0}/{1}_{2}_take{3}.wav", ["zoom/bus_9_take0 (1).wav"], "bus, street_traffic"),
        ("{0}/{1}-{2}.wav", ["zoom/bus-9-again.wav"], "bus, street_traffic"),
        ("{0}_{2}.wav", [], "0, 1, 2, 3 and 2 more"),
    ],
)
def test_init_lists_class_in_file_names_beside_device(template, extra_paths, expected_classes):
    fields = itertools.product(("phone", "zoom"), ("bus", "street_traffic"), range(6))
    paths = [template.format(device, label, index, index % 2) for device, label, index in fields]
    write_clips(ROOT, paths + extra_paths)
    assert {"phone, zoom", expected_classes} <= list_candidates().keys()


@pytest.mark.parametrize("prefix", ["", "rec_"])
def test_init_names_leading_words_that_no_pattern_reads(prefix):
    fields = itertools.product(("phone", "zoom"), (f"{prefix}bus", f"{prefix}tram"), (0, 1, "1b", 2))
    write_clips(ROOT, list(itertools.starmap("{}/{}{}.wav".format, fields)))
    with pytest.raises(InputError, match="start of the file names: bus, tram"):
        run_init()


def test_init_accepts_class_directories_given_hexadecimal_names():
    names = [f"{zlib.crc32(bytes([index])):08x}" for index in range(200)]
    write_clips(ROOT, [f"{'ab'[index % 2]}/{name}.wav" for index, name in enumerate(names)])
    assert choose_source(ROOT, AudioSource()) == AudioSource()


def test_init_uses_split_column_under_any_heading():
    table = format_table(
        "file,label,usage", lambda index: f"{index}.wav,{index % 2},{'test' if index < 4 else 'train'}"
    )
    write_data(FLAT_PATHS, {"clips.csv": table})
    assert {clip.path for clip in run_init().test} == {"0.wav", "1.wav", "2.wav", "3.wav"}
    assert "Unused columns" not in STUDY_FILE.read_text()


def test_init_keeps_takes_together_given_published_names_on_two_devices():
    names = [path.removeprefix("recordings/") for path in LAYOUTS["fsdd"].clips]
    write_data([f"{device}/{name}" for device in ("phone", "zoom") for name in names])
    dataset = run_init("--pattern", "{domain}/{label}_{name*}.wav")
    assert count_takes_in_splits(dataset, lambda path: Path(path).name) == len(names)


def test_init_rejects_paths_without_class():
    write_data(FLAT_PATHS, {"ages.csv": "speaker,age\nanna,31\n"})
    with pytest.raises(InputError, match="ages.csv is not used: it names none.* do not show the classes"):
        run_init()


def test_init_rejects_table_with_missing_clips():
    write_data(
        FLAT_PATHS[:-2], {"clips.csv": format_table("file,label", lambda index: f"{index}.wav,{index % 2}")}
    )
    with pytest.raises(InputError, match="2 listed files are not in data/audio: 18.wav, 19.wav"):
        run_init()


@pytest.mark.parametrize("name", ["meta/clips.csv", "clips.txt"])
def test_init_uses_table_beside_audio(name):
    table = format_table(
        "filename,label,set", lambda index: f"{index}.wav,{index % 2},{'test' if index < 4 else 'train'}"
    )
    write_data(FLAT_PATHS, {name: table})
    assert {clip.path for clip in run_init().test} == {"0.wav", "1.wav", "2.wav", "3.wav"}


def test_init_uses_fold_column():
    write_data(
        FLAT_PATHS,
        {
            "clips.csv": format_table(
                "file,label,fold", lambda index: f"{index}.wav,{index % 2},{index // 2 + 1}"
            )
        },
    )
    dataset = run_init()
    assert [clip.path for clip in dataset.valid + dataset.test] == ["16.wav", "17.wav", "18.wav", "19.wav"]


@pytest.mark.parametrize("headings", ["site,species", "category,class"])
def test_init_lists_columns_that_could_be_class(headings):
    table = format_table(
        f"filename,{headings}", lambda index: f"{index}.wav,{'NS'[index // 10]},{'ab'[index % 2]}"
    )
    write_data(FLAT_PATHS, {"clips.csv": table})
    candidates = list_candidates()
    assert list(candidates) == ["N, S", "a, b"]
    assert run_init(*candidates["a, b"]).classes == ["a", "b"]
    assert f'# Unused columns: "{headings.split(",")[0]}".' in STUDY_FILE.read_text()


def test_init_rejects_two_labeled_tables():
    table = format_table("file,label", lambda index: f"{index}.wav,{index % 2}")
    write_data(FLAT_PATHS, {"train.csv": table, "test.csv": table})
    with pytest.raises(InputError, match="the tables test.csv, train.csv; join them"):
        run_init()


@pytest.mark.parametrize("has_table", [False, True])
def test_init_ignores_list_of_clips_only_on_request(has_table):
    write_data(CLASS_PATHS, {"test.txt": "\n".join(CLASS_PATHS[::5])})
    if has_table:
        write_files(
            ROOT, {"clips.csv": "\n".join(["path,label", *(f"{path},{path[:4]}" for path in CLASS_PATHS)])}
        )
    assert "test.txt may hold the files' classes or splits" in str(invoke_init().exception)
    run_init(*list_candidates()["bell, rain"])
    assert "# test.txt is not used: it has no header" in STUDY_FILE.read_text()


def test_init_names_combined_labels_and_unused_files():
    table = format_table("file,label", lambda index: f"{index}.wav,{'Rain;Speech' if index % 2 else 'Rain'}")
    write_data([*FLAT_PATHS, "audio/extra.wav"], {"clips.csv": table, "ages.csv": "speaker,age\nanna,31\n"})
    for text in (invoke_init().stderr, STUDY_FILE.read_text()):
        assert "10 files have labels that look like several labels ('Rain;Speech')" in text
        assert "ages.csv is not used: it names none of the files" in text
        assert "Left out 1 files that are not in the table: audio/extra.wav" in text


@pytest.mark.parametrize(
    "template",
    [
        "{1}/{0}/{2}.wav",
        "{0}/{0}_{2}_{1}.wav",
        "{1}/{0}/{1}{2:04}.wav",
        "{1}/{0}/{1}_take_{2}.wav",
        "{1}/{0}/{1}{0}{2}.wav",
    ],
)
def test_init_keeps_parallel_takes_in_one_split(template):
    fields = itertools.product(("bus", "park", "tram"), ("mic1", "phone", "zoom"), range(12))
    takes = {template.format(label, device, take): (label, take) for label, device, take in fields}
    write_data(takes)
    dataset = run_init(*list_candidates()["bus, park, tram"])
    assert dataset.unseen_domains
    assert count_takes_in_splits(dataset, takes.get) == 36

    source = read_study(STUDY_FILE).task.data
    with pytest.raises(InputError, match="may be one original in two domains"):
        read_dataset(dataset.root, replace(source, parallel=None))
    assert not read_dataset(dataset.root, replace(source, parallel=False)).left_out


def test_init_finds_parallel_takes_when_table_renames_devices():
    devices = {"zoom": "Zoom H4n", "mic1": "1", "mic2": "2"}
    fields = itertools.product(devices, ("bus", "tram"), range(12))
    rows = {f"{device}/{label}/{take}.wav": f"{label},{devices[device]}" for device, label, take in fields}
    table = "\n".join(["path,label,device", *(f"{path},{cells}" for path, cells in rows.items())])
    write_data(rows, {"clips.csv": table})
    assert count_takes_in_splits(run_init(), lambda path: path.partition("/")[2]) == 24


SEPARATED_TEMPLATES = ["{0}/{2:03}_{1}.wav", "{0}/{1}_{2}.wav", "{0}/{0} {2} {1}.wav"]
JOINED_TEMPLATES = ["{0}/{2:03}{1}.wav", "{0}/{1}{2:03}.wav", "{0}/202403{2}T11{2}00{1}.wav"]


def write_takes_on_two_devices(template):
    """Write the clips, and return the label and take number of each path."""
    fields = itertools.product(("bus", "park", "tram"), ("iphone", "zoom_h4n_xy"), range(10, 22))
    takes = {template.format(label, device, take): (label, take) for label, device, take in fields}
    write_data(takes)
    return takes


@pytest.mark.parametrize("template", SEPARATED_TEMPLATES)
def test_init_finds_devices_that_contain_separator(template):
    takes = write_takes_on_two_devices(template)
    dataset = run_init(*list_candidates()["bus, park, tram"])
    assert count_takes_in_splits(dataset, takes.get) == 36
    assert {clip.domain for clip in dataset.test} == {"iphone", "zoom_h4n_xy"}


@pytest.mark.parametrize("template", JOINED_TEMPLATES)
def test_init_keeps_takes_together_given_device_joined_with_number(template):
    takes = write_takes_on_two_devices(template)
    dataset = run_init(*list_candidates()["bus, park, tram"])
    assert count_takes_in_splits(dataset, takes.get) == 36
    assert dataset.classes == ["bus", "park", "tram"]


@pytest.mark.parametrize("template", [*JOINED_TEMPLATES, "{0}/{1}/{2}.wav"])
def test_read_dataset_does_not_split_takes_without_domain(template):
    takes = write_takes_on_two_devices(template)
    with pytest.raises(InputError, match="may be one original in two domains"):
        read_dataset(ROOT, AudioSource())
    dataset = read_dataset(ROOT, AudioSource(parallel=True))
    assert count_takes_in_splits(dataset, takes.get) == 36
    assert {clip.domain for clips in dataset.splits.values() for clip in clips} == {None}


def test_read_dataset_does_not_treat_split_directories_as_devices():
    fields = itertools.product(("train", "test"), ("bus", "tram"), range(12))
    write_data(list(itertools.starmap("{}/{}/{}.wav".format, fields)))
    assert len(read_dataset(ROOT, AudioSource()).test) == 24


@pytest.mark.parametrize("devices", [("ch1", "ch2"), ("mic1", "mic2", "phone", "zoom")])
def test_init_distinguishes_numbered_devices_from_numbered_takes(devices):
    fields = itertools.product(("bus", "tram"), range(1, 13), devices)
    write_data(list(itertools.starmap("{}/take{:02}{}.wav".format, fields)))
    dataset = run_init("--pattern", "{label}/{name}.wav")
    assert count_takes_in_splits(dataset, lambda path: re.match(r"\D+\d+", path)[0]) == 24


def test_read_dataset_does_not_treat_subclasses_as_devices():
    for subclass, index in itertools.product(("dog/bark", "dog/growl", "cat/meow", "cat/purr"), range(15)):
        write_tone(ROOT / f"{subclass}{index}.wav", seconds=0.1)
    assert len(read_dataset(ROOT, AudioSource()).test) == 12


def test_init_keeps_takes_together_when_device_lacks_classes():
    fields = itertools.product(("bus", "park", "tram"), "abcdefgh", ("pixel", "sony", "zoom"))
    write_data(
        [
            f"{label}/{take}_{device}.wav"
            for label, take, device in fields
            if device != "pixel" or label == "bus"
        ]
    )
    dataset = run_init(*list_candidates()["bus, park, tram"])
    assert count_takes_in_splits(dataset, lambda path: path.split("_")[0]) == 24
