import json
import math

import pytest
import torch
import torch.nn.functional as F
from helpers import STUDY_TOML, build_mlp, generate_clusters, write_study

import sharpscape
from sharpscape.study.runner import run_study
from sharpscape.tuning.defaults import TUNER_VERSION
from sharpscape.tuning.trial import get_trial_settings

pytestmark = pytest.mark.usefixtures("device")


def create_memory_limited_loss(max_batch_size):
    def compute_losses(model, batch):
        if model.training and len(batch[1]) > max_batch_size:
            raise RuntimeError("CUDA out of memory")
        return F.cross_entropy(model(batch[0]), batch[1], reduction="none")

    return compute_losses


@pytest.mark.parametrize("optimizer", [None, "sgd", "adam", "adamw"])
def test_tune_matches_best_of_grid_within_budget(optimizer):
    data = generate_clusters(1500, 1000)
    batch_costs = []

    def compute_counted_losses(model, batch):
        batch_costs.append(len(batch[1]) * (1 if model.training else 0.3))
        return F.cross_entropy(model(batch[0]), batch[1], reduction="none")

    def compute_final_loss(recipe):
        torch.manual_seed(1)
        return sharpscape.train(build_mlp(), *data, recipe).history[-1].valid_loss

    recipe = sharpscape.tune(build_mlp(), *data, 10, optimizer=optimizer, batch_loss=compute_counted_losses)
    counted_cost = sum(batch_costs) / (10 * (1500 + 0.3 * 1000))
    assert 0.9 * counted_cost < recipe.cost <= counted_cost <= 1
    grid = [recipe.changed(learning_rate=value, weight_decay=0) for value in (1e-3, 0.01, 0.1)]
    assert compute_final_loss(recipe) < 1.08 * min(map(compute_final_loss, grid))
    assert {trial.purpose for trial in recipe.trials} >= {"learning_rate", "momentum", "weight_decay"}
    assert {trial.settings["optimizer"] for trial in recipe.trials} <= {optimizer or "adamw", "muon"}
    assert get_trial_settings(recipe) in [trial.settings for trial in recipe.trials]


def test_tune_is_deterministic(tmp_path):
    model = build_mlp()
    data = generate_clusters(500, 200)
    recipe = sharpscape.tune(model, *data, momentum=0.8)
    assert sharpscape.tune(model, *data, momentum=0.8).to_dict() == recipe.to_dict()
    assert "Momentum 0.8: as given" in str(recipe)
    recipe.save(tmp_path / "recipe.json")
    assert sharpscape.train(model, *data, tmp_path / "recipe.json").recipe == recipe


def test_tune_resumes_after_interruption(tmp_path):
    model = build_mlp()
    data = generate_clusters(500, 200)

    def tune_with_step_limit(max_step_count, **options):
        """Return the recipe's record and the number of training steps."""
        step_count = 0

        def count_step(batch):
            nonlocal step_count
            step_count += 1
            if step_count > max_step_count:
                raise KeyboardInterrupt
            return batch

        return sharpscape.tune(model, *data, 20, augment=count_step, **options).to_dict(), step_count

    expected, total_step_count = tune_with_step_limit(math.inf)
    out = tmp_path / "progress.json"
    with pytest.raises(KeyboardInterrupt):
        tune_with_step_limit(total_step_count - 10, out=out)
    record, step_count = tune_with_step_limit(math.inf, out=out)
    assert record == expected
    assert step_count == 4 + expected["trials"][-1]["steps"]  # two probes and the last trial


@pytest.mark.parametrize("change", ["seed", "loss", "augment", "frozen_layer"])
def test_tune_ignores_progress_of_other_inputs(tmp_path, change):
    def create_augment(scale):
        return lambda batch: (scale * batch[0], batch[1])

    model = build_mlp()
    data = generate_clusters(100, 50)
    options = {"augment": create_augment(1), "learning_rate": 0.01, "epochs": 2}
    sharpscape.tune(model, *data, out=tmp_path / "progress.json", **options)
    changes = {"seed": 1, "loss": torch.nn.MultiMarginLoss(), "augment": create_augment(2)}
    if change == "frozen_layer":
        model[0].requires_grad_(False)
    else:
        options[change] = changes[change]
    recipe = sharpscape.tune(model, *data, out=tmp_path / "progress.json", **options)
    assert recipe.to_dict() == sharpscape.tune(model, *data, **options).to_dict()


def test_tune_keeps_other_file_at_out(tmp_path):
    sharpscape.Recipe().save(tmp_path / "recipe.json")
    with pytest.raises(sharpscape.InputError, match="is not the progress of a tuning"):
        sharpscape.tune(build_mlp(), *generate_clusters(20, 20), out=tmp_path / "recipe.json")
    assert sharpscape.Recipe.load(tmp_path / "recipe.json") == sharpscape.Recipe()


@pytest.mark.parametrize("schedule", ["cosine", "linear"])
def test_tune_keeps_given_schedule_and_settings(schedule):
    settings = {"warmup_fraction": 0.2, "max_grad_norm": 1, "label_smoothing": 0.1, "adam_beta2": 0.95}
    model = build_mlp()
    data = generate_clusters(500, 200)
    recipe = sharpscape.tune(model, *data, 5, optimizer="muon", schedule=schedule, **settings)
    assert recipe == recipe.changed(optimizer="muon", schedule=schedule, **settings)
    assert "the range test advises a peak" in str(recipe)
    assert sharpscape.train(model, *data, recipe).history[-1].valid_accuracy > 0.65


@pytest.mark.expects_fallback("batch_size")
def test_tune_reports_fallback_when_initial_batch_exceeds_memory(fallbacks):
    recipe = sharpscape.tune(
        build_mlp(), *generate_clusters(200, 50), 3, batch_loss=create_memory_limited_loss(10)
    )
    assert recipe.batch_size == 8
    assert "16 does not fit in memory" in str(recipe)
    assert recipe.fallbacks == tuple(fallbacks)
    assert [fallback["cause"] for fallback in recipe.to_dict()["fallbacks"]] == ["CUDA out of memory"]


def test_tune_reports_no_fallback_when_doubled_batch_exceeds_memory():
    options = {"budget": 0.01, "learning_rate": 0.01, "batch_loss": create_memory_limited_loss(40)}
    recipe = sharpscape.tune(build_mlp(), *generate_clusters(200, 50), 300, **options)
    assert "Batch size 32: 64 does not fit in memory" in str(recipe)
    assert recipe.fallbacks == ()


def test_tuned_recipe_record_has_stable_keys():
    record = sharpscape.tune(build_mlp(), *generate_clusters(200, 50), 4).to_dict()
    assert list(record) == [
        *sharpscape.Recipe().to_dict(),
        "tuner_version",
        "cost",
        "range_test",
        "trials",
    ]
    assert list(record["trials"][0]) == [
        "purpose",
        "settings",
        "steps",
        "loss",
        "accuracy",
        "curves",
        "required_loss",
    ]
    assert list(record["trials"][0]["settings"]) == [
        "optimizer",
        "batch_size",
        "learning_rate",
        "momentum",
        "weight_decay",
    ]
    assert " ".join(record["range_test"]) == (
        "status max_lr min_lr constant_lr failing_lr super_convergence weight_decay curves mode settings"
    )
    assert list(record["range_test"]["settings"]) == ["optimizer", "batch_size", "momentum", "seed"]
    assert (
        " ".join(record["range_test"]["curves"][0])
        == "weight_decay rates valid_loss valid_accuracy train_loss"
    )


def test_tune_raises_for_nan_in_data():
    train_data, valid_data = generate_clusters(1500, 100)
    train_data[0][700, 0] = torch.nan
    with pytest.raises(sharpscape.InputError, match="no recipe was found.*look for NaN"):
        sharpscape.tune(build_mlp(), train_data, valid_data)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 3600}, "in whole trainings.* 1000, got 3600"),
        ({"optimizer": "kfac"}, "the optimizer to tune must be .*, got 'kfac'"),
        ({"optimizer": torch.optim.Rprop([torch.zeros(1)])}, "Rprop reads its learning rate only"),
        ({"optimizer": torch.optim.Optimizer([torch.zeros(1)], {})}, "a group of Optimizer has no 'lr'"),
        ({"optimizer": torch.optim.SGD([torch.zeros(1)])}, "none of the trainable parameters"),
    ],
)
def test_tune_rejects_invalid_argument(options, message):
    with pytest.raises(sharpscape.InputError, match=message):
        sharpscape.tune(build_mlp(), *generate_clusters(20, 20), **options)


def test_study_tunes_run_with_tuned_schedule(tmp_path):
    grid = 'schedule = ["step", "tuned"]\ndropout = 0.1\nweight_decay = 1e-3\n'
    table = run_study(write_study(tmp_path, STUDY_TOML + grid), tmp_path / "out").table
    assert table["name"].tolist() == ["lr 0.01, step", "tuned", "lr 0.03, step"]
    run_directory = tmp_path / "out" / "runs" / table["run"][1]
    recipe = sharpscape.Recipe.load(run_directory / "recipe.json")
    training = json.loads((run_directory / "training.json").read_text())
    assert (recipe.schedule, recipe.learning_rate) == ("1cycle", table["tuned_learning_rate"][1])
    assert training["recipe"]["learning_rate"] == recipe.learning_rate
    assert training["recipe"]["tuner_version"] == recipe.tuner_version == TUNER_VERSION
    assert training["identity"]["options"]["dropout"] == 0.1
    assert recipe.optimizer == table["optimizer"][1]
    assert not list(run_directory.glob("unfinished-*"))
