"""A recipe's settings as axes of a study's grid."""

import pytest

from sharpscape import Recipe
from sharpscape.study.config import read_study


def list_training_settings(directory, grid):
    (directory / "study.toml").write_text(f"[grid]\n{grid}", encoding="utf-8")
    return [run.training for run in read_study(directory / "study.toml").list_runs()]


@pytest.mark.parametrize(
    ("grid", "extra_settings"),
    [
        ("", "label_smoothing = 0\nadam_beta2 = 0.999\nadam_epsilon = 1e-8\nwarmup_fraction = [0, 0.2]"),
        ("optimizer = ['sgd', 'kfac', 'sam']", "adam_beta2 = [0.9, 0.95]\nadam_epsilon = [1e-6, 1e-7]"),
        ("optimizer = 'gdtuo'", "adam_epsilon = 1e-6"),
        ("schedule = ['cosine', 'linear']", "warmup_fraction = 0.1\nlowest_momentum = 0.5\nperiod = [1, 2]"),
        ("schedule = 'tuned'\noptimizer = 'muon'", "warmup_fraction = 0.2"),
    ],
)
def test_grid_drops_settings_without_effect(tmp_path, grid, extra_settings):
    assert list_training_settings(tmp_path, f"{grid}\n{extra_settings}") == list_training_settings(
        tmp_path, grid
    )


def test_grid_crosses_settings_only_where_they_have_effect(tmp_path):
    grid = """
    optimizer = ["sgd", "Muon"]
    schedule = ["constant", "cosine"]
    warmup_fraction = [0, 0.2]
    adam_beta2 = [0.95, 0.999]
    max_grad_norm = 1
    label_smoothing = 0.1
    choose_by = "last"
    """
    recipes = [Recipe(**settings) for settings in list_training_settings(tmp_path, grid)]
    assert len(recipes) == (1 + 2) * (1 + 2)
    assert {(recipe.max_grad_norm, recipe.label_smoothing, recipe.choose_by) for recipe in recipes} == {
        (1, 0.1, "last")
    }
