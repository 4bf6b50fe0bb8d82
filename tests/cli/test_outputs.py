"""No command replaces or deletes a file that sharpscape did not write."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import pandas as pd
import pytest
from helpers import run_command
from matplotlib.figure import Figure

from sharpscape import InputError
from sharpscape.report import writer
from sharpscape.report.tables import Results
from sharpscape.storage.files import lock_directory
from sharpscape.storage.records import read_record, write_record
from sharpscape.tasks.audio import demo

TASK_SOURCE = """
import torch

def task():
    data = torch.randn(16, 3), torch.arange(16) % 2
    return torch.nn.Linear(3, 2), data, data
"""
TABLE_OPTIONS = ("--sharpness", "sharpness", "--id", "id", "--factors", "model")
TABLE_REPORT_FILES = [
    "report.html",
    "summary.csv",
    "summary.tex",
    "correlations.csv",
    "ranking.csv",
    "figures/effects.pdf",
    "lock",
]
REPORT_FILES = [*TABLE_REPORT_FILES, "results.csv", "groups.csv", "measure_correlations.csv"]
STUDY_FILES = [*REPORT_FILES, "results.json", "progress.jsonl", "figures", "runs"]
# The target cannot be imported, so an error that names the file came before any work.
MISSING_TARGET = "absent_module:task"
FOREIGN_FILE_CASES = [
    *((("study", "finished/study.toml", "--out", "output"), name) for name in STUDY_FILES),
    *((("report", "finished/out", "--out", "output"), name) for name in REPORT_FILES),
    *(
        (("report", "library/table.csv", *TABLE_OPTIONS, "--out", "output"), name)
        for name in TABLE_REPORT_FILES
    ),
    *(
        (("demo", "--out", "output"), name)
        for name in ["results.csv", "scenes/meta.csv", "scenes/audio/bus.wav"]
    ),
    *(
        (("train", MISSING_TARGET, "--keep-every", 1, "--out", "output"), name)
        for name in ["run.json", "curves.png", "lock", "checkpoint.safetensors", "epochs/0001.safetensors"]
    ),
    *(
        (("tune", MISSING_TARGET, "--out", "output/recipe.json"), name)
        for name in ["recipe.json", "recipe.html"]
    ),
    *(
        (("landscape", MISSING_TARGET, "--out", "output/plane.json"), name)
        for name in ["plane.json", "plane.png"]
    ),
    (("landscape", MISSING_TARGET, "--export", "output/plane.h5"), "plane.h5"),
    (("sharpness", MISSING_TARGET, "--out", "output/result.json"), "result.json"),
    (("predict", "finished/out", "tones", "--out", "output/classes.csv"), "classes.csv"),
]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    shutil.unpack_archive(Path(__file__).parents[1] / "compatibility/release_0_1.zip", directory)
    return directory


@pytest.fixture(autouse=True)
def _working_directory(release, tmp_path, monkeypatch):
    """Change to a directory with the studies and the table of release 0.1.0, a task and an empty `output`."""
    for name in ("finished", "interrupted", "library"):
        shutil.copytree(release / name, tmp_path / name)
    (tmp_path / "tones").symlink_to(release / "tones")
    (tmp_path / "outputs_task.py").write_text(TASK_SOURCE)
    (tmp_path / "output").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.delitem(sys.modules, "outputs_task", raising=False)


def write_user_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix in (".pdf", ".png"):
        Figure(figsize=(1, 1)).savefig(path)
    elif path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.update(xcoordinates=[0, 1], train_loss=[1, 2])
    else:
        path.write_text(
            '{"runs": 3}' if ".json" in path.name else "model,runs,score_mean,score_sd\na,3,1,2\n"
        )


def read_tree(directory):
    return {path: path.read_bytes() if path.is_file() else None for path in Path(directory).rglob("*")}


@pytest.mark.parametrize(
    ("arguments", "name"), FOREIGN_FILE_CASES, ids=[f"{case[0][0]}-{case[1]}" for case in FOREIGN_FILE_CASES]
)
def test_command_rejects_foreign_file_before_any_work(arguments, name):
    write_user_file(Path("output", name))
    expected = read_tree("output")
    with pytest.raises(InputError, match=f"output/{name}"):
        run_command(*arguments)
    assert read_tree("output") == expected


@pytest.mark.parametrize("name", ["groups.csv", "figures/landscapes.pdf"])
def test_study_rejects_foreign_file_in_existing_study_directory(name):
    write_user_file(Path("interrupted/out", name))
    with pytest.raises(InputError, match=f"{name}, which sharpscape did not write"):
        run_command("study", "interrupted/study.toml", "--out", "interrupted/out")


def test_study_rejects_output_that_replaces_checkpoint_table():
    Path("listed.toml").write_text('[checkpoints]\ntable = "finished/out/results.csv"')
    with pytest.raises(InputError, match=r"results\.csv, which is an input"):
        run_command("study", "listed.toml", "--out", "finished/out")


@pytest.mark.parametrize("source", [("finished/out",), ("library/table.csv", *TABLE_OPTIONS)])
def test_report_rejects_directory_of_another_study(source):
    with pytest.raises(InputError, match="is a study's"):
        run_command("report", *source, "--out", "interrupted/out")


def test_report_reruns_beside_files_with_other_names(monkeypatch):
    monkeypatch.setattr(writer, "FIGURES", writer.FIGURES[:1])
    shutil.copy("library/table.csv", "output/results.csv")
    write_user_file(Path("output/figures/custom.pdf"))
    expected = read_tree("output")
    for _ in range(2):
        run_command("report", "output/results.csv", *TABLE_OPTIONS, "--out", "output")
    assert expected.items() < read_tree("output").items()


def test_train_reruns_in_same_directory():
    arguments = "train", "outputs_task:task", "--epochs", 1, "--keep-every", 1, "--out", "output"
    assert run_command(*arguments)["history"] == run_command(*arguments)["history"]


def test_landscape_replaces_generated_default_figure_and_any_named_figure():
    arguments = "landscape", "outputs_task:task", "--points", 2, "--line", "--export", "output/line.h5"
    run_command(*arguments)
    Path("landscape.json").unlink()
    run_command(*arguments)
    write_user_file(Path("named.png"))
    user_content = Path("named.png").read_bytes()
    run_command(*arguments, "--figure", "named.png")
    assert Path("named.png").read_bytes() != user_content


def test_landscape_accepts_unmarked_figure_only_beside_its_surface():
    """Release 0.1.0 drew at 200 dpi, and left matplotlib's default metadata."""
    Figure(figsize=(1, 1)).savefig("library/surface.png", dpi=200)
    with pytest.raises(InputError, match="cannot import"):
        run_command("landscape", MISSING_TARGET, "--out", "library/surface.json")
    Path("library/surface.json").unlink()
    with pytest.raises(InputError, match=r"surface\.png, which sharpscape did not write"):
        run_command("landscape", MISSING_TARGET, "--out", "library/surface.json")


def test_tune_accepts_page_of_earlier_recipe_but_not_report():
    shutil.copy(next(Path("finished/out/runs").glob("*/recipe.html")), "recipe.html")
    with pytest.raises(InputError, match="cannot import"):
        run_command("tune", MISSING_TARGET)
    with pytest.raises(InputError, match=r"would replace finished/out/report\.html"):
        run_command("tune", MISSING_TARGET, "--out", "finished/out/report.json")


def test_prepare_demo_resumes_interrupted_generation(monkeypatch):
    write_scenes = demo.write_scenes
    monkeypatch.setattr(demo, "write_scenes", lambda root: write_scenes(root, location_count=2, take_count=1))
    demo.prepare_demo(Path("output"))
    Path("output/scenes/meta.csv").unlink()
    demo.prepare_demo(Path("output"))
    assert Path("output/scenes/meta.csv").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("landscape", MISSING_TARGET, "--out", "."), r"name a file that ends in \.json"),
        (("landscape", MISSING_TARGET, "--export", "."), r"ends in \.h5"),
        (("tune", MISSING_TARGET, "--out", "."), r"new \.json file"),
        (("hessian", MISSING_TARGET, "--figure", "outputs_task.py/a.png"), "is not a directory"),
        (("train", MISSING_TARGET, "--out", "outputs_task.py"), "is not a directory"),
        (("surface", "library/surface.json", "--figure", "a.jpg"), r"ends in \.png"),
    ],
)
def test_command_names_unusable_output_path(arguments, message):
    with pytest.raises(InputError, match=message):
        run_command(*arguments)


# Root can write anywhere, so the script changes user once a first report has imported every module.
READ_ONLY_SCRIPT = """
import contextlib, os, sys
from sharpscape.cli.main import main
from sharpscape.report import writer

def run_main(*arguments):
    sys.argv = ["sharpscape", *arguments]
    with contextlib.suppress(SystemExit):
        main()

writer.FIGURES = []
writer.write_page = lambda path, *arguments, **values: path.write_text("")
run_main("report", "study", "--out", "first")
if os.geteuid() == 0:
    os.setuid(65534)
run_main("status", "study")
run_main("report", "study", "--out", "second")
run_main("report", "study")
"""


def test_status_and_report_work_on_read_only_study():
    # Another user cannot enter pytest's temporary directories.
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        directory.chmod(0o777)
        study_directory = shutil.copytree("finished/out", directory / "study")
        with lock_directory(study_directory):
            for path in [study_directory, *study_directory.rglob("*")]:
                path.chmod(0o555)
            script = [sys.executable, "-c", READ_ONLY_SCRIPT]
            result = subprocess.run(script, cwd=directory, capture_output=True, text=True)
        assert "The study is running" in result.stdout, result.stderr
        assert (directory / "second/results.csv").read_text() == (directory / "first/results.csv").read_text()
    assert (
        result.stderr
        == "error: cannot write study/report.html, since study is read-only; choose another path\n"
    )


def test_results_leave_lower_point_empty_where_no_search_was_made():
    path = Path("finished/out/results.json")
    record = read_record(path)
    unsearched = record["runs"][0]["sharpness"]
    for result in (unsearched, *unsearched["groups"].values()):
        result.update(looked_lower=False, lower_point=None)
    record["runs"][1]["sharpness"].update(looked_lower=True, lower_point=None)
    write_record(path, record, with_checksum=True)
    results = Results.read(path.parent)
    assert results.table["lower_point_found"].tolist() == [None, False]
    assert pd.isna(results.groups["lower_point_found"].iloc[0])


@pytest.mark.parametrize("is_hdf5", [False, True])
def test_landscape_rejects_foreign_directions_file_before_loading_model(is_hdf5):
    path = Path("output/plane-directions.h5")
    path.write_text("notes")
    if is_hdf5:
        with h5py.File(path, "w") as file:
            file["azimuth"] = [0, 90]
    content = path.read_bytes()
    with pytest.raises(InputError, match="plane-directions.h5, which sharpscape did not write"):
        run_command("landscape", MISSING_TARGET, "--export", "output/plane.h5")
    assert path.read_bytes() == content
