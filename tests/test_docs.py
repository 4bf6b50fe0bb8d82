"""The examples in the manual run, and its lists agree with the code."""

import itertools
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pandas as pd
import pytest
import typer
from helpers import STUDY_TOML, write_study, write_tone
from typer.testing import CliRunner

import sharpscape
from sharpscape.cli.main import app
from sharpscape.measures import registry
from sharpscape.study.config import read_study
from sharpscape.study.runner import run_study
from sharpscape.tasks.audio.manifests.published import PUBLISHED_DATASETS
from sharpscape.tasks.datasets.manifests.patterns import match_pattern
from sharpscape.tasks.datasets.manifests.tables import HEADINGS
from tests.reference.images import write_domain_directories

ROOT = Path(__file__).parents[1]


def read_page(page):
    return (ROOT / page).read_text(encoding="utf-8")


def find_code_blocks(page):
    """Return the language, file name (its title, or empty) and code of each block."""
    return re.findall(r'^```(\w+)(?: title="(.*?)")?\n(.*?)^```', read_page(page), re.DOTALL | re.MULTILINE)


def run_documentation_examples(page, after_command=lambda: None, shell=True):
    """Run the page's code blocks in order, and return the variables that they define."""
    namespace = {}
    for language, filename, code in find_code_blocks(page):
        if filename:
            Path(filename).write_text(code, encoding="utf-8")
        elif language == "python":
            exec(code, namespace)
        for line in code.splitlines() if shell and language == "sh" else ():
            program, *arguments = shlex.split(line, comments=True)
            if program == "make":  # which would run these tests again
                subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True, capture_output=True)
            else:
                result = CliRunner().invoke(app, arguments, catch_exceptions=False)
                assert (program, result.exit_code) == ("sharpscape", 0), result.output
                after_command()
    return namespace


@pytest.fixture(autouse=True)
def _use_temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])


def test_readme_examples_run():
    assert run_documentation_examples("README.md")["s"].relative_error <= 0.1


def test_checkpoint_guide_finds_difference():
    assert run_documentation_examples("docs/guide-checkpoints.md")["difference"].significant
    assert Path("comparison.png").exists()


def test_loop_guide_trains_and_measures():
    namespace = run_documentation_examples("docs/guide-loop.md")
    assert max(result.evaluations for result in namespace["log"]) < 25_000
    assert namespace["run"].history[-1].valid_accuracy > 0.6


def test_frameworks_guide_logs_sharpness():
    namespace = run_documentation_examples("docs/guide-frameworks.md")
    assert [entry["step"] for entry in namespace["trainer"].state.log_history if "sharpness" in entry] == [
        20,
        40,
    ]
    assert namespace["line"].barrier >= 0
    assert namespace["logged"].results[40].top_eigenvalue > 0


def test_audio_guide_writes_listed_files():
    for device in ("phone", "recorder", "zoom"):
        for label_number, label in enumerate(("bus", "park", "tram", "wind"), 1):
            for take in range(5):
                path = Path("recordings", device, label, f"{take}.wav")
                write_tone(path, 500 * label_number, seed=list(str(path).encode()))

    def shrink_study():
        overrides = {"width": 0.03, "epochs": 2, "seed": 0, "hop": 256}
        study = Path("study.toml").read_text(encoding="utf-8").replace("tolerance = 0.1", "planes = 2")
        for key, value in overrides.items():
            study = re.sub(rf"(?m)^{key} = .*", f"{key} = {value}", study)
        Path("study.toml").write_text(study, encoding="utf-8")

    run_documentation_examples("docs/guide-audio.md", shrink_study)
    assert read_study(Path("study.toml")).task.data.unseen == ["phone"]
    listed_files = re.findall(r"`([\w/*]+\.(?:pdf|tex|csv))`", read_page("docs/guide-audio.md"))
    assert [name for name in listed_files if not list(Path("out/study").glob(name))] == []
    assert Path("landscape.pdf").exists()


def test_findings_page_quotes_stored_results():
    Path("examples").symlink_to(ROOT / "examples")
    run_documentation_examples("docs/findings.md")
    ranking = pd.read_csv("out/cifar/ranking.csv")
    assert len(ranking) == 3
    for row in ranking.itertuples():
        text = f"{row.pearson:.2f} ({row.pearson_low:.2f} to {row.pearson_high:.2f})".replace("-", "−")
        assert text in read_page("docs/findings.md")


def test_images_page_runs_study():
    write_domain_directories(Path("images"))
    run_documentation_examples("docs/images.md")
    assert Path("out/study/report.html").exists()


def test_functions_page_runs_study():
    run_documentation_examples("docs/functions.md")
    assert "rmse" in Path("out/houses/report.html").read_text(encoding="utf-8")


def test_layouts_page_patterns_match_examples():
    examples = re.findall(r"^\| `(\{.*?)` \| `(.*?)` \|", read_page("docs/layouts.md"), re.MULTILINE)
    labels = [match_pattern([path], pattern, [".ogg", ".wav"])[0]["label"] for pattern, path in examples]
    assert labels == ["dog", "dog_bark", "tram", "tram"]


def test_layouts_page_lists_all_headings_and_datasets():
    page = read_page("docs/layouts.md")
    names = [*itertools.chain(*HEADINGS.values()), *(dataset.name for dataset in PUBLISHED_DATASETS)]
    assert [name for name in names if name not in page and name.replace("_", " ") not in page] == []


@pytest.mark.parametrize(
    "page", ["sharpness", "landscapes", "curvature", "training", "tuning", "optimizers", "gpu"]
)
def test_python_examples_run(page, capsys):
    run_documentation_examples(f"docs/{page}.md", shell=False)
    assert capsys.readouterr().out


def test_checkpoint_example_loads_weights():
    namespace = run_documentation_examples("docs/checkpoints.md")
    assert namespace["loaded"].bias.tolist() == namespace["model"].bias.tolist()


def test_study_file_example_shows_defaults(tmp_path):
    (tmp_path / "study.toml").write_text(find_code_blocks("docs/studies.md")[0][2], encoding="utf-8")
    documented = read_study(tmp_path / "study.toml")
    (tmp_path / "default.toml").write_text("[grid]", encoding="utf-8")
    default = read_study(tmp_path / "default.toml")
    assert (documented.title, documented.task.features) == (default.title, default.task.features)
    assert documented.list_runs()[0].training == default.list_runs()[0].training


def test_example_network_trains(tmp_path):
    (tmp_path / "from_the_manual.py").write_text(find_code_blocks("docs/studies.md")[1][2])
    study = write_study(tmp_path, STUDY_TOML.replace("width = 0.05", 'network = "from_the_manual:small"'))
    assert run_study(study, tmp_path / "out").table["status"].tolist() == ["trained"] * 2


def test_reference_pages_list_all_names():
    assert [
        name for name in sharpscape.__all__ if f"::: sharpscape.{name}\n" not in read_page("docs/api.md")
    ] == []
    commands = typer.main.get_command(app).commands
    assert [name for name in commands if f"sharpscape {name}" not in read_page("docs/commands.md")] == []


def test_version_matches_citation_and_changelog():
    version = tomllib.loads(read_page("pyproject.toml"))["project"]["version"]
    assert f"\nversion: {version}\n" in read_page("CITATION.cff")
    assert f"\n## {version} " in read_page("CHANGELOG.md")


def test_architecture_page_measure_runs_in_study(tmp_path, monkeypatch):
    run_documentation_examples("docs/architecture.md", shell=False)
    monkeypatch.setattr(registry, "MEASURES", [*registry.MEASURES, "confidence:ConfidenceMeasure"])
    monkeypatch.setattr("sharpscape.report.writer.FIGURES", [])
    study = write_study(tmp_path, STUDY_TOML + "[[confidence]]\n[[confidence]]\ntemperature = 1e6\n")
    table = run_study(study, tmp_path / "out").table
    assert table["confidence_1e+06"].tolist() == pytest.approx([0.5, 0.5], abs=0.01)  # two classes
    assert (table["confidence_1"] > 0.6).all()
