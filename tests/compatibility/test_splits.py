"""A study that release 0.1.0 began keeps its split, and its report names the leaks."""

import itertools

import numpy as np
import pytest
from compatibility.stored_studies import get_artifact_times, read_results_table, rerun_study
from helpers import run_command, run_study_file
from tasks.audio.generated import encode_audio, generate_melody, write_audio
from tasks.audio.generated_layouts import LAYOUTS, write_clips

from sharpscape import InputError
from sharpscape.report.findings import build_findings
from sharpscape.report.tables import Results
from sharpscape.results.leakage import describe_leakage
from sharpscape.results.run_directory import StudyDirectory
from sharpscape.storage.records import read_record, write_record
from sharpscape.study.config import read_study
from sharpscape.study.plan import create_plan
from sharpscape.tasks.audio.feature_cache import compute_file_digest
from sharpscape.tasks.audio.source import AudioSource
from sharpscape.tasks.audio.splits.legacy_split import annotate_leaks, read_legacy_dataset
from sharpscape.tasks.audio.study_data import load_study_data
from sharpscape.tasks.datasets.split_summary import summarize_dataset
from sharpscape.tasks.datasets.splits.dataset import read_dataset


@pytest.fixture(autouse=True)
def _skip_figures(monkeypatch):
    """Drawing the figures takes longer than these studies do."""
    monkeypatch.setattr("sharpscape.report.writer.FIGURES", [])


@pytest.fixture
def leaky_directory(release_directory):
    return release_directory / "leaky"


def get_stored_run(study_directory):
    return study_directory / "out/runs" / read_results_table(study_directory)["run"][0]


def get_take(path):
    """Return the class and index of the clip that a path of the `leaky` study has the audio of."""
    label, name = path.split("/")
    index = int(name.partition(".")[0])
    return label, (index - 100) // 7 if name.endswith(".flac") else index


def test_leaky_study_keeps_split_and_names_leaks_on_every_rerun(leaky_directory):
    stored_run = get_stored_run(leaky_directory)
    stored_times = get_artifact_times(leaky_directory)
    text = (leaky_directory / "study.toml").read_text()
    for grid in ("", "", "seed = [0, 1]\n"):
        results = run_study_file(leaky_directory / "study.toml", text + grid)
        assert stored_run.name in results.table["run"].tolist()
        assert stored_times.items() <= get_artifact_times(leaky_directory).items()
        leaks = results.record.data.leaks
        assert len(leaks) >= 4
        assert all(get_take(leak.path) == get_take(leak.other_path) for leak in leaks)
    assert len({path.read_text() for path in leaky_directory.glob("out/runs/*/heard.json")}) == 1
    assert "leak from another split" in build_findings(results)[0]
    assert "new --out" in build_findings(results)[1]
    page = (leaky_directory / "out/report.html").read_text(encoding="utf-8")
    assert all(f"<td>{leak.path}</td>" in page for leak in leaks)


def test_leaky_study_keeps_split_when_interrupted_in_first_training(leaky_directory):
    stored_run = get_stored_run(leaky_directory)
    (leaky_directory / "out/results.json").unlink()
    for path in stored_run.iterdir():
        if path.name not in ("origin.json", "heard.json"):
            path.unlink()
    assert rerun_study(leaky_directory)["run"].tolist() == [stored_run.name]


def test_leaky_study_is_split_without_leaks_in_new_directory(leaky_directory):
    results = run_study_file(leaky_directory / "study.toml", out="new")
    assert results.table["run"][0] != get_stored_run(leaky_directory).name
    assert (results.record.data.leaks, results.record.data.is_legacy_split) == ((), False)


def test_leaky_study_is_split_without_leaks_once_its_training_clips_change(leaky_directory):
    write_audio(leaky_directory / "clips/low/50.wav", generate_melody(0))
    write_audio(leaky_directory / "clips/low/51.wav", generate_melody(1))
    data = run_study_file(leaky_directory / "study.toml").record.data
    assert (data.leaks, data.is_legacy_split) == ((), False)


def test_sharpness_of_leaky_run_uses_its_own_training_clips(leaky_directory):
    expected = pytest.approx(read_results_table(leaky_directory)["sharpness"][0], rel=1e-3)
    stored_run = get_stored_run(leaky_directory)
    options = ["--data", leaky_directory / "clips", "--planes", 2]
    assert run_command("sharpness", stored_run, *options)["value"] == expected
    rerun_study(leaky_directory)
    assert run_command("sharpness", stored_run, *options)["value"] == expected


def test_sharpness_of_built_in_network_uses_split_of_leaky_checkpoint(leaky_directory, monkeypatch):
    monkeypatch.chdir(leaky_directory)
    options = ["--study", "study.toml", "--width", 0.03, "--planes", 2]
    result = run_command("sharpness", "cnn10", "--checkpoint", get_stored_run(leaky_directory), *options)
    assert result["value"] == pytest.approx(read_results_table(leaky_directory)["sharpness"][0], rel=1e-3)


def test_checkpoint_and_fine_tuning_studies_use_split_of_leaky_run(leaky_directory):
    stored = read_results_table(leaky_directory)
    weights = f"out/runs/{stored['run'][0]}"
    text = (leaky_directory / "study.toml").read_text()
    (leaky_directory / "models.csv").write_text(f"checkpoint,network\n{weights},cnn10\n")
    measured = run_study_file(
        leaky_directory / "study.toml",
        text.partition("[grid]")[0] + '[checkpoints]\ntable = "models.csv"',
        "new",
    )
    assert measured.table["sharpness"][0] == pytest.approx(stored["sharpness"][0], rel=1e-3)
    tuned = run_study_file(leaky_directory / "study.toml", f'{text}weights = "{weights}"', "tuned")
    assert tuned.record.data.leaks == measured.record.data.leaks != ()


def test_study_and_its_run_ignore_clips_that_release_skipped(release_directory):
    study_directory = release_directory / "mp3"
    stored = read_results_table(study_directory)
    for seed in range(4):
        encode_audio(study_directory / f"clips/low/{20 + seed}.3gp", generate_melody(seed), codec="aac")
    options = ["--data", study_directory / "clips", "--planes", 2]
    result = run_command("sharpness", get_stored_run(study_directory), *options)
    assert result["value"] == pytest.approx(stored["sharpness"][0], rel=1e-3)
    assert rerun_study(study_directory)["run"].tolist() == stored["run"].tolist()
    assert read_record(study_directory / "out/results.json")["data"]["legacy_split"]


def test_study_without_leaks_uses_clips_that_are_added_after_rerun(release_directory):
    study_directory = release_directory / "mp3"
    rerun_study(study_directory)
    encode_audio(study_directory / "clips/low/20.3gp", generate_melody(0), codec="aac")
    assert sum(run_study_file(study_directory / "study.toml").record.data.split_sizes.values()) == 13


def test_sharpness_rejects_run_trained_on_misdecoded_mp3(release_directory):
    study_directory = release_directory / "misdecoded_mp3"
    with pytest.raises(InputError, match="decoded train/.*long.mp3.* wrongly"):
        run_command("sharpness", get_stored_run(study_directory), "--data", study_directory / "clips")


@pytest.mark.parametrize(("parallel", "relation"), [(None, "take"), (True, "take"), (False, None)])
def test_annotate_leaks_finds_takes_whose_numbers_were_compared_as_text(tmp_path, parallel, relation):
    for label, index in itertools.product(("bus", "tram"), range(15)):
        for device, width in (("phone", 1), ("sony", 1), ("zoom", 3)):
            write_audio(tmp_path / f"{device}/{label}/{index:0{width}}.wav", np.zeros(80))
    source = AudioSource(pattern="{domain}/{label}/{index}.wav", parallel=parallel)
    leaks = annotate_leaks(read_legacy_dataset(tmp_path, source, as_listed=False), None).leaks
    assert {leak.relation for leak in leaks} == ({relation} if relation else set())


def describe_legacy_split(root, source):
    """Return the data summary in the results of a study that release 0.1.0 began, and its findings."""
    data = summarize_dataset(annotate_leaks(read_legacy_dataset(root, source, as_listed=False), None))
    return data, " ".join(describe_leakage(data))


@pytest.mark.parametrize("pattern", [None, "{label}/{part2*}_{part3}.wav"])
def test_annotate_leaks_finds_speakers_and_official_test_clips_of_speech_commands(tmp_path, pattern):
    layout = LAYOUTS["speech_commands"]
    source = AudioSource(pattern=pattern, parallel=False)
    write_clips(layout.write(tmp_path), [f"_background_noise_/{name}_noise.wav" for name in "abcd"])
    train_paths = {clip.path for clip in read_legacy_dataset(tmp_path, source, as_listed=False).train}

    data, text = describe_legacy_split(tmp_path, source)

    assert set(data.trained_official_test_paths) == train_paths & layout.test_paths != set()
    assert {leak.relation for leak in data.leaks} == {"group"}
    assert data.trained_official_test_paths[0] in text
    assert "5 files are used as clips that the dataset does not publish as examples: _background" in text


def test_annotate_leaks_finds_marked_test_clips_that_were_trained_on(tmp_path):
    rows = [f"{'test' if index < 8 else 'train'}/{index}.wav,{index % 2}" for index in range(20)]
    (tmp_path / "clips.csv").write_text("\n".join(["file,label", *rows]))
    data, text = describe_legacy_split(tmp_path, AudioSource(table="clips.csv"))
    assert data.split_sizes["test"] == 4
    assert {path[:5] for path in data.trained_held_out_paths} == {"test/"}
    assert "marked for testing or validation by the directories test, train" in text


def test_annotate_leaks_finds_format_variants_by_name(tmp_path):
    fields = itertools.product("ab", range(10), ("wav", "mp3"))
    write_clips(tmp_path, list(itertools.starmap("{}/{}.{}".format, fields)))
    leaks = describe_legacy_split(tmp_path, AudioSource())[0].leaks
    assert leaks
    assert all(leak.path[:-3] == leak.other_path[:-3] for leak in leaks)


def test_findings_say_that_stored_study_was_not_checked_for_leaks(leaky_directory):
    assert "was not checked for leaks" in build_findings(Results.read(leaky_directory / "out"))[0]


def test_finalize_legacy_split_accepts_truncated_mp3_that_run_was_trained_on(release_directory, caplog):
    """The stored run is given the digests that release 0.1.0 records for the truncated file."""
    study_directory = release_directory / "mp3"
    stored_run = get_stored_run(study_directory)
    digests = read_record(stored_run / "heard.json")
    root = study_directory / "clips"
    path = next(path for path in sorted(root.rglob("*.mp3")) if compute_file_digest(path) in digests["train"])
    digests["train"].remove(compute_file_digest(path))
    path.write_bytes(path.read_bytes()[:-50])
    digests["train"].append(compute_file_digest(path))
    write_record(stored_run / "heard.json", digests)

    study = read_study(study_directory / "study.toml")
    output = StudyDirectory(study_directory / "out")
    data = create_plan(study, output).data_plans[None].load_data()

    relative_path = path.relative_to(root).as_posix()
    assert data.summary.corrupt_paths == (relative_path,)
    assert not data.splits["train"].misdecoded_paths  # which would change the run's ID
    assert f"them: {relative_path}" in caplog.text
    with pytest.raises(InputError, match="truncated"):
        load_study_data(read_dataset(root, study.task.data), study.task.features, output.cache_directory)
