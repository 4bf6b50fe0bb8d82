"""examples/dcase2020.toml is the study of Milling et al. (2024)."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from helpers import read_figure_svg, run_command, write_tone

from sharpscape.study.config import read_study
from sharpscape.tasks.audio.manifests.official_splits import TAU_LISTS

STUDY_FILE = Path(__file__).parents[2] / "examples" / "dcase2020.toml"
FACTOR_NAMES = ("network", "optimizer", "learning_rate", "batch_size", "seed")


@pytest.fixture
def published_runs(real_data):
    """The values of `FACTOR_NAMES` for each published run, by the name of its directory."""
    table = pd.read_csv(real_data("published") / "asc_sharpness_results.csv").dropna(subset="Mean Sharpness")
    return {
        directory: (network.lower(), optimizer.lower().split()[0], float(learning_rate), int(size), int(seed))
        for _, network, size, learning_rate, optimizer, seed, *_, directory in table.to_numpy()
    }


def test_paper_grid_matches_published_table(published_runs):
    study = read_study(STUDY_FILE)
    factors = [tuple(run.factors[name] for name in FACTOR_NAMES) for run in study.list_runs()]
    assert sorted(factors) == sorted(published_runs.values())
    assert [measure.planes for measure in study.measures if measure.name == "sharpness"] == [3]


def test_paper_checkpoint_table_matches_published_directories(published_runs):
    runs = read_study(STUDY_FILE.with_name("published_states.toml")).list_runs()
    expected = {f"../data/states/{name}/state.pth.tar": factors for name, factors in published_runs.items()}
    assert {run.weights: tuple(run.factors.values()) for run in runs} == expected


def test_dry_run_lists_runs_without_data(tmp_path):
    estimate = run_command("study", STUDY_FILE, "--dry-run", "--data", tmp_path / "absent")
    assert (len(estimate["runs"]), estimate["feature_bytes"]) == (38, None)


def write_reduced_dataset(official_root, root):
    """Write tones under the official names of about one clip for each scene, device and split."""
    (root / "evaluation_setup").mkdir(parents=True)
    shutil.copy(official_root / "meta.csv", root)
    metadata = pd.read_csv(root / "meta.csv", sep="\t")
    for split, list_name in TAU_LISTS.items():
        clips = pd.read_csv(official_root / list_name, sep="\t").merge(metadata)
        clips = clips.groupby(["scene_label", "source_label"]).sample(1, random_state=0)
        clips = clips[["filename", "scene_label"]][:: 2 if split == "train" else 1]
        clips.to_csv(root / list_name, sep="\t", index=False)
        for index, (path, label) in enumerate(clips.to_numpy()):
            write_tone(root / path, 200 * len(label), 0.32, 16000, seed=[index, len(split)])


@pytest.mark.figures
def test_paper_study_runs_on_reduced_dataset(real_data, tmp_path):
    write_reduced_dataset(real_data("tau2020"), tmp_path / "tau")
    text = STUDY_FILE.read_text(encoding="utf-8").replace("epochs = 50", "epochs = 1\nwidth = 0.02")
    text = text.replace("planes = 3", "planes = 1") + "[features]\nduration = 0.32\nbands = 32"
    (tmp_path / "study.toml").write_text(text, encoding="utf-8")
    arguments = ["study", tmp_path / "study.toml", "--data", tmp_path / "tau", "--out", tmp_path / "out"]

    estimate = run_command(*arguments, "--dry-run")
    assert not (tmp_path / "out").exists()
    output = run_command(*arguments)

    assert estimate["feature_bytes"] == next(tmp_path.glob("out/features/*/rows.f32")).stat().st_size
    assert min(run["training_seconds"] for run in estimate["runs"]) > 0
    runs = pd.DataFrame(output["runs"])
    assert runs["status"].tolist() == ["trained"] * 38
    assert runs["planes"].eq(1).all()
    unseen_accuracy = runs.filter(regex="accuracy_s[456]").mean(axis=1)
    assert runs["ood_accuracy"].tolist() == pytest.approx(unseen_accuracy.tolist())
    assert any("chosen on the test clips" in sentence for sentence in output["findings"])
    assert "Accuracy by city" in read_figure_svg(tmp_path / "out/report.html")
