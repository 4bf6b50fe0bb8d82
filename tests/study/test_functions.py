"""Studies whose data comes from a user's function."""

import sys
import textwrap
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from helpers import run_command, run_study_file

import sharpscape
from sharpscape import InputError
from sharpscape.core import devices
from sharpscape.study.config import read_study
from sharpscape.tasks.data import DataRequest

MODULE_HEADER = """
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

def rmse(outputs, targets):
    return (outputs - targets).square().mean().sqrt()

def build_mlp(hidden=4):
    return nn.Sequential(nn.Linear(3, hidden), nn.Tanh(), nn.Linear(hidden, 2))

def load():
    x = torch.from_numpy(np.load("inputs.npy"))
    labels = (x[:, 0] > 0).long()
    y = x[:, :1] - x[:, 1:2]
"""
INPUTS = np.random.default_rng(0).standard_normal((120, 3), np.float32)
GRID = "[sharpness]\nplanes = 2\nexamples = 16\n[grid]\nepochs = 3\nlearning_rate = 0.05\n"


@pytest.fixture(autouse=True)
def _write_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sharpscape.tasks.user_code._digests_at_import", {})  # as in a new process
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    np.save("inputs.npy", INPUTS)
    yield
    sys.modules.pop("user_data", None)


def write_function(body, data_settings="", grid_settings=""):
    Path("user_data.py").write_text(MODULE_HEADER + textwrap.indent(textwrap.dedent(body), "    "))
    Path("study.toml").write_text(
        f'[data]\nfunction = "user_data:load"\n{data_settings}\n{GRID}{grid_settings}'
    )
    return Path("study.toml")


def load_splits(body, data_settings=""):
    return read_study(write_function(body, data_settings)).task.load_data(DataRequest(cache_directory=Path()))


def list_indices(split):
    return [int(name.partition("/")[2]) for name in split.item_digests]


def test_regression_study_reports_given_metric_by_domain():
    body = """
        return {
            "model": nn.Linear(3, 1), "train": (x, y), "loss": nn.MSELoss(),
            "domains": ["near"] * 90 + ["far"] * 30, "metric": rmse, "higher_is_better": False,
        }
    """
    record = run_study_file(write_function(body, 'unseen = "far"', "seed = [0, 1]")).record
    assert (record.data.metric.name, record.data.metric.higher_is_better) == ("rmse", False)
    for run in record.runs:
        model = sharpscape.load_model(Path("out/runs", run.run_id))
        errors = model(torch.from_numpy(INPUTS[90:])).detach().numpy()[:, 0] - (
            INPUTS[90:, 0] - INPUTS[90:, 1]
        )
        assert run.ood_accuracy == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-5)
        assert run.train_accuracy == pytest.approx(run.train_loss**0.5, rel=1e-4)
    best_run = min(record.runs, key=lambda run: run.selected_epoch.valid_loss)
    assert record.select_best_run() == best_run


def test_multi_label_study_without_metric_reports_mean_loss():
    body = """
        targets = (x > 0).float()
        splits = dict(zip(["train", "valid", "test"], zip(x.split(50), targets.split(50))))
        return {"model": nn.Linear(3, 3), "loss": nn.BCEWithLogitsLoss(), **splits}
    """
    results = run_study_file(write_function(body))
    record = results.record
    assert {measure.column for measure in results.other_measures if "loss" in measure.column} == {
        "train_mean_loss",
        "valid_loss",
    }
    inputs = torch.from_numpy(INPUTS[100:])
    expected = F.binary_cross_entropy_with_logits(sharpscape.load_model("out")(inputs), (inputs > 0).float())
    assert record.data.metric.name == "mean_loss"
    assert record.runs[0].id_accuracy == pytest.approx(expected.item(), rel=1e-5)


def test_classifier_on_dict_batches_takes_grid_options():
    body = """
        items = [{"features": row, "label": label} for row, label in zip(x, labels)]
        return {"model": build_mlp, "train": DataLoader(items, 16, shuffle=True), "classes": ["no", "yes"]}
    """
    runs = run_study_file(write_function(body, "", "options.hidden = [2, 8]")).record.runs
    assert [run.parameter_count for run in runs] == [14, 50]
    table = pd.read_csv(Path("out", runs[1].predictions_path))
    indices = [int(name.partition("/")[2]) for name in table["path"]]
    assert list(table["label"] == "yes") == list(INPUTS[indices, 0] > 0)
    logits = sharpscape.load_model(Path("out/runs", runs[1].run_id))(torch.from_numpy(INPUTS[indices]))
    assert table["p_yes"].to_numpy() == pytest.approx(logits.softmax(1)[:, 1].detach().numpy(), abs=1e-5)
    assert runs[1].id_accuracy == (table["label"] == table["predicted"]).mean()


def test_returned_module_is_initialized_by_each_seed():
    task = read_study(write_function("return build_mlp(), (x, labels)")).task
    weights = [
        task.build_model(task.get_network("model", Path()), {}, 2, seed)[0].weight for seed in (0, 1, 0)
    ]
    assert not torch.equal(weights[0], weights[1])
    assert torch.equal(weights[0], weights[2])
    assert weights[0] is not weights[2]


def test_changed_code_data_or_weights_give_new_run():
    body = """
        model = nn.Linear(3, 2)
        model.load_state_dict(torch.load("start.pt"))
        return model, (x, labels)
    """

    def get_run_id(function_body):
        return run_study_file(write_function(function_body)).record.runs[0].run_id

    torch.save(torch.nn.Linear(3, 2).state_dict(), "start.pt")
    run_ids = [get_run_id(body)]
    assert get_run_id(body) == run_ids[0]
    torch.save(torch.nn.Linear(3, 2).state_dict(), "start.pt")
    run_ids.append(get_run_id(body))
    np.save("inputs.npy", INPUTS * 1.001)
    run_ids.append(get_run_id(body))
    run_ids.append(get_run_id(body + "    # edited\n"))
    assert len(set(run_ids)) == 4


def test_training_examples_related_to_test_examples_are_left_out():
    body = """
        x[5] = x[100]
        labels[5] = labels[100]
        groups = {"train": [index // 2 for index in range(100)], "test": [49] + list(range(60, 79))}
        return {"train": (x[:100], labels[:100]), "test": (x[100:], labels[100:]), "groups": groups}
    """
    data = load_splits(body)
    assert len(data.splits["test"].examples) == 20
    train_indices = list_indices(data.splits["train"])
    assert set(range(100)) - {*train_indices, *list_indices(data.splits["valid"])} == {4, 5, 98, 99}
    (batch,) = data.splits["train"].examples.read_batches(np.arange(len(train_indices)), 1000)
    assert np.array_equal(batch[0], INPUTS[train_indices])


def test_discrete_data_needs_keep_copies():
    body = 'return {"train": ((x[:, :1] > 0).float(), labels)}'
    with pytest.raises(InputError, match="set keep_copies = true"):
        load_splits(body)
    assert sum(load_splits(body, "keep_copies = true").summary.split_sizes.values()) == 120


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ('"domain": []', "unknown key 'domain'; did you mean 'domains'"),
        ('"domains": ["a"] * 7', "7 domains for 120 train examples"),
        ('"groups": [float("nan")] * 120', "empty value in groups"),
        ('"test": (-x, labels), "groups": range(120)', "a list for each of train, test"),
        ('"metric": rmse', "higher_is_better"),
        ('"metric": lambda *_: 0, "higher_is_better": True', "metric_name"),
        ('"classes": ["only"]', "integer from 0 to 0"),
        (
            '"train": DataLoader(TensorDataset(x, labels), sampler=WeightedRandomSampler([1] * 120, 120))',
            "custom sampler",
        ),
    ],
)
def test_invalid_result_names_cause(entries, message):
    with pytest.raises(InputError, match=message):
        load_splits(f'return {{"train": (x, labels)}} | {{{entries}}}')


def test_train_output_is_run_of_same_function():
    body = """
        splits = {"train": (x[:80], y[:80]), "valid": (x[80:100], y[80:100]), "test": (x[100:], y[100:])}
        domains = {name: ["odd", "even"] * (len(inputs) // 2) for name, (inputs, _) in splits.items()}
        metric = {"metric": rmse, "higher_is_better": False}
        return {"model": nn.Linear(3, 1), "loss": nn.MSELoss(), "domains": domains, **splits, **metric}
    """
    write_function(body)
    trained = run_command("train", "user_data:load", "--epochs", 2, "--out", "first")
    assert 0 < trained["id_rmse"] < 3
    from_run = run_command("sharpness", "first", "--planes", 2, "--by", "domain")
    from_function = run_command(
        "sharpness", "user_data:load", "--checkpoint", "first", "--planes", 2, "--by", "domain"
    )
    assert (from_run["value"], list(from_run["groups"])) == (
        from_function["value"],
        list(from_function["groups"]),
    )
    run_command("train", "first", "--epochs", 3, "--out", "second")
    assert run_command("compare", "first", "second", "--tolerance", 0.3)
    assert run_command("landscape", "first", "--toward", "second", "--points", 3)

    np.save("inputs.npy", -INPUTS)
    with pytest.raises(InputError, match="not those that first was trained on"):
        run_command("sharpness", "first")


def test_module_is_imported_under_fixed_seed_and_without_its_unused_imports():
    Path("unused_script.py").write_text("raise SystemExit(1)")
    body = """
        return nn.Linear(3, 2), (x[ORDER[:50]], labels[ORDER[:50]])
    """
    write_function(body)
    with Path("user_data.py").open("a") as file:
        file.write(
            "ORDER = torch.randperm(120)\nif __name__ == '__main__':\n    from unused_script import main\n"
        )
    center_losses = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        sys.modules.pop("user_data", None)
        center_losses.append(run_command("sharpness", "user_data:load", "--planes", 1)["center_loss"])
    assert center_losses[0] == center_losses[1]


def test_train_records_model_seed_and_rejects_any_changed_example():
    body = """
        class Rows(torch.utils.data.Dataset):
            def __len__(self):
                return 3000
            def __getitem__(self, index):
                return x[index % 100] + (index == 1) * x[119] + index / 1e4, labels[index % 100]
        model = nn.Linear(3, 2)
        model.register_buffer("projection", torch.randn(3, 3), persistent=False)
        model.register_forward_pre_hook(lambda module, inputs: inputs[0] @ module.projection)
        valid = x[100:110], labels[100:110]
        return {"model": model, "train": Rows(), "valid": valid, "test": TensorDataset(-x)}
    """
    write_function(body)
    arguments = "train", "user_data:load", "--epochs", 1, "--batch-size", 500, "--seed", 1, "--out", "run"
    run = run_command(*arguments)  # its test data has no labels
    logits = sharpscape.load_model("run")(torch.from_numpy(INPUTS[100:110]))
    valid_loss = F.cross_entropy(logits, torch.from_numpy(INPUTS[100:110, 0] > 0).long())
    assert valid_loss.item() == pytest.approx(run["history"][0]["valid_loss"], rel=1e-5)
    np.save("inputs.npy", np.vstack([INPUTS[:119], -INPUTS[119:]]))
    with pytest.raises(InputError, match="began on other data"):
        run_command(*arguments)


def test_items_that_random_sampler_rarely_draws_count_as_training_data():
    body = """
        weights = [1.0] * 80 + [1e-9] * (COUNT - 80)
        dataset = TensorDataset(x[:COUNT], labels[:COUNT])
        loader = DataLoader(dataset, 8, sampler=WeightedRandomSampler(weights, 50))
        return {"train": loader, "valid": (x[90:100], labels[90:100]), "test": (x[100:], labels[100:])}
    """
    train = load_splits(body.replace("COUNT", "90")).splits["train"]
    assert (len(train.item_digests), len(train.examples), len(train.fields["label"])) == (90, 50, 50)
    with pytest.raises(InputError, match="custom sampler"):
        load_splits(body.replace("COUNT", "110"))


@pytest.mark.parametrize(
    "tensors",
    [
        "x, labels",
        "x.T.contiguous().T.bfloat16(), labels - 1",
        "x[:, 0], x[:, :0], labels.bool()",
        "x, labels[:, None]",
        "x, y[:, 0]",
    ],
)
def test_tensors_give_same_digests_and_labels_as_list_of_items(tensors):
    from_tensors = load_splits(f'return {{"train": TensorDataset({tensors})}}')
    from_items = load_splits(f'return {{"train": list(zip({tensors}))}}')
    assert from_tensors.summary == from_items.summary
    for name, split in from_items.splits.items():
        assert from_tensors.splits[name].item_digests == split.item_digests
        assert from_tensors.splits[name].fields == split.fields


def test_digest_covers_batches_of_user_class():
    body = """
        class Batch:
            def __init__(self, items):
                self.inputs = torch.stack(items)
        return {"train": DataLoader(x.unbind(), collate_fn=Batch), "batch_loss": lambda model, batch: 0}
    """
    digest = load_splits(body).splits["train"].digest
    np.save("inputs.npy", INPUTS * 2)
    assert load_splits(body).splits["train"].digest != digest


def test_random_transform_and_functional_cross_entropy_are_recognized():
    body = """
        class Noisy(TensorDataset):
            def __getitem__(self, index):
                return x[index] + torch.randn(3), labels[index]
        return {"train": Noisy(x), "loss": nn.functional.cross_entropy}
    """
    summary = load_splits(body).summary
    assert (summary.classes, summary.metric) == (("0", "1"), None)
    assert "randomly transformed" in summary.notes[0]


@pytest.mark.parametrize(
    ("entries", "settings", "message"),
    [
        ('"metric": rmse, "higher_is_better": False', "", "the metric rmse must return a number"),
        (
            '"domains": ["a"] * 100 + ["b"] * 20, "groups": [*range(100), *[-1] * 20]',
            "folds = 3",
            "domains b have",
        ),
    ],
)
def test_study_fails_before_training(entries, settings, message):
    with pytest.raises(InputError, match=message):
        run_study_file(
            write_function(f'return {{"model": build_mlp, "train": (x, labels), {entries}}}', settings)
        )
    assert not list(Path("out").glob("runs/*"))


@pytest.mark.parametrize(
    "command_line",
    [
        "study study.toml",
        "study study.toml --dry-run",
        "train user_data:load --epochs 1",
        "tune user_data:load --epochs 1 --batch-size 40 --learning-rate 0.1 --momentum 0.9",
        "sharpness user_data:load --planes 1",
        "hessian user_data:load",
        "landscape user_data:load --points 3",
    ],
)
def test_command_with_device_option_never_selects_default_device(command_line, monkeypatch):
    body = """
        splits = {"train": (x[:80], y[:80]), "valid": (x[80:100], y[80:100]), "test": (x[100:], y[100:])}
        metric = {"metric": rmse, "higher_is_better": False}
        return {"model": nn.Linear(3, 1), "loss": nn.MSELoss(), **splits, **metric}
    """
    write_function(body)
    monkeypatch.setattr(devices, "get_default_device", lambda: pytest.fail("--device was ignored"))
    run_command(*command_line.split(), "--device", "cpu")


def test_dry_run_times_dict_batches():
    write_function('return build_mlp(), [{"features": row, "label": label} for row, label in zip(x, labels)]')
    assert run_command("study", "study.toml", "--dry-run")["runs"][0]["training_seconds"] > 0
