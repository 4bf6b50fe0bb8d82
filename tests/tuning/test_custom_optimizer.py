"""A torch optimizer as the argument `optimizer` of `tune` and `range_test`."""

import copy
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import build_mlp, generate_clusters
from torch import nn, optim

import sharpscape
from sharpscape import InputError, Recipe


class CountingSGD(optim.Optimizer):
    """Has a setting outside its groups and an integer in its state, and flattens gradients with `view`."""

    def __init__(self, params, lr=0.1, power=0.0):
        super().__init__(params, {"lr": lr})
        self.power = power

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            closure()
        for group in self.param_groups:
            for weight in group["params"]:
                count = self.state[weight]["count"] = self.state[weight].get("count", 0) + 1
                weight.view(-1).sub_(weight.grad.view(-1), alpha=group["lr"] / count**self.power)


class RenamingSGD(optim.SGD):
    def __init__(self, params, limit=1.0):
        super().__init__(params)
        self.threshold = limit


def build_grouped_adamw(model):
    groups = [
        {"params": [model[0].weight], "weight_decay": 0.2},
        {"params": [model[2].weight], "weight_decay": 0.05, "lr": 0.005, "betas": (0.4, 0.9)},
        {"params": [model[0].bias, model[2].bias], "weight_decay": 0},
    ]
    return optim.AdamW(groups, 0.01, betas=(0.8, 0.95), eps=1e-3, amsgrad=True)


def build_matrix_muon(model):
    return optim.Muon([model[0].weight, model[2].weight], 0.01, nesterov=False, ns_steps=3)


OPTIMIZERS = {
    "grouped_adamw": build_grouped_adamw,
    "muon": build_matrix_muon,
    "nesterov": lambda model: optim.SGD(
        model.named_parameters(), 0.01, 0.97, weight_decay=0.1, nesterov=True
    ),
    "rmsprop": lambda model: optim.RMSprop(model.parameters(), 0.01, alpha=0.5, centered=True),
    "adagrad": lambda model: optim.Adagrad(model.parameters(), 0.01, initial_accumulator_value=0.3),
    "nadam": lambda model: optim.NAdam(model.parameters(), torch.tensor(0.01), momentum_decay=0.1),
    "lbfgs": lambda model: optim.LBFGS(model.parameters(), 0.01, max_iter=2),
    "counting": lambda model: CountingSGD(model.parameters(), 0.01, power=0.5),
    "sam": lambda model: sharpscape.SAM(model, build_grouped_adamw(model), 0.3, adaptive=True),
}


def take_step(model, optimizer, data):
    def compute_loss():
        model.zero_grad()
        loss = F.cross_entropy(model(data[0]), data[1])
        loss.backward()
        return loss

    optimizer.step(compute_loss)


def tune_fixed_recipe(model, data, optimizer, **options):
    options = {"learning_rate": 0.01, "batch_size": len(data[1]), "schedule": "constant", **options}
    return sharpscape.tune(model, data, data, 4, budget=0.01, optimizer=optimizer, **options)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_stored_recipe_trains_like_given_optimizer(name, tmp_path):
    (data,) = generate_clusters(20)
    model = build_mlp()
    reference = copy.deepcopy(model)
    recipe = tune_fixed_recipe(model, data, OPTIMIZERS[name](model), choose_by="last")
    recipe.save(tmp_path / "recipe.json")
    assert sharpscape.train(model, data, data, tmp_path / "recipe.json").recipe == recipe

    optimizer = OPTIMIZERS[name](reference)
    for _ in range(4):
        take_step(reference, optimizer, data)
    assert type(recipe.build(model, 1)[0]) is type(optimizer)
    torch.testing.assert_close(
        model.state_dict(), reference.state_dict(), rtol=1e-4, atol=2e-4 if name == "muon" else 1e-6
    )


@pytest.mark.parametrize("name", ["grouped_adamw", "rmsprop", "counting"])
def test_range_test_matches_plain_loop_with_given_optimizer(name):
    train_data, valid_data = generate_clusters(20, 50)
    model = build_mlp()
    options = {"start": 1e-4, "end": 3e-3, "steps": 10, "mode": "linear"}
    result = sharpscape.range_test(
        model, train_data, valid_data, optimizer=OPTIMIZERS[name](model), **options
    )

    optimizer = OPTIMIZERS[name](model)
    factors = [group["lr"] / 0.01 for group in optimizer.param_groups]
    expected = []
    for learning_rate in np.linspace(1e-4, 3e-3, 10):
        for group, factor in zip(optimizer.param_groups, factors, strict=True):
            group["lr"] = learning_rate * factor
        take_step(model, optimizer, train_data)
        expected.append(F.cross_entropy(model(valid_data[0]), valid_data[1]).item())
    assert result.curves[0].valid_loss[1:] == pytest.approx(expected, rel=1e-5)
    assert result.settings["optimizer"] == type(optimizer).__name__.lower()


def test_tune_changes_only_learning_rate_of_given_optimizer():
    model = build_mlp()
    given = build_grouped_adamw(model)
    recipe = sharpscape.tune(model, *generate_clusters(500, 200), 5, budget=3, optimizer=given, batch_size=20)
    assert (
        "Weight decay 0.2: the largest in the given AdamW, whose groups keep 0.2, 0.05, 0." in recipe.reasons
    )
    assert {trial.purpose for trial in recipe.trials} == {"starting point", "learning_rate"}
    optimizer, scheduler = recipe.build(model, 20)
    for _ in range(44):  # to the peak of the 1cycle
        optimizer.step()
        scheduler.step()
    for group, expected in zip(optimizer.param_groups, given.param_groups, strict=True):
        assert group["lr"] == pytest.approx(expected["lr"] * recipe.learning_rate / 0.01)
        assert {key: group[key] for key in expected if key != "lr"} == {
            key: expected[key] for key in expected if key != "lr"
        }


def test_given_weight_decay_and_momentum_scale_all_groups():
    model = build_mlp()
    options = {"weight_decay": 0.4, "momentum": 0.9, "schedule": "1cycle"}
    recipe = tune_fixed_recipe(model, *generate_clusters(20), build_grouped_adamw(model), **options)
    groups = recipe.make_optimizer(model).param_groups
    assert [group["weight_decay"] for group in groups] == [0.4, 0.1, 0]
    assert [group["betas"] for group in groups] == [(0.9, 0.95), (0.45, 0.9), (0.9, 0.95)]
    assert recipe.lowest_momentum == 0.9
    assert type(recipe.changed(optimizer="sgd").make_optimizer(model)) is optim.SGD


def test_tune_ignores_values_that_scheduler_wrote():
    model = build_mlp()
    (data,) = generate_clusters(20)
    optimizer = optim.SGD(model.parameters(), 0.01, 0.95)
    expected = tune_fixed_recipe(model, data, optimizer)
    scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10, max_momentum=0.95)
    optimizer.step()
    scheduler.step()
    assert tune_fixed_recipe(model, data, optimizer) == expected


def test_training_with_given_optimizer_resumes_exactly(cnn, images, tmp_path):
    data = images[0][:40], images[1][:40]
    recipe = tune_fixed_recipe(cnn, data, OPTIMIZERS["counting"](cnn), choose_by="last")
    expected = copy.deepcopy(cnn)
    sharpscape.train(expected, data, data, recipe)

    def interrupt_training(history):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sharpscape.train(copy.deepcopy(cnn), data, data, recipe, out=tmp_path, after_epoch=interrupt_training)
    sharpscape.train(cnn, data, data, recipe, out=tmp_path)
    torch.testing.assert_close(cnn.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_train_validates_in_eval_mode_of_optimizer():
    modes = []

    class ModalSGD(optim.SGD):
        def train(self):
            modes.append("train")

        def eval(self):
            modes.append("eval")

    model = build_mlp()
    (data,) = generate_clusters(20)
    recipe = tune_fixed_recipe(model, data, ModalSGD(model.parameters()))
    modes.clear()
    sharpscape.train(model, data, data, recipe, after_epoch=lambda history: modes.append("validated"))
    assert modes == ["train", "eval", "validated"] * 4


@pytest.mark.parametrize(
    ("build_optimizer", "options", "message"),
    [
        (lambda model: RenamingSGD(model.parameters(), 5.0), {}, "threshold=1.0 instead of 5.0"),
        (OPTIMIZERS["adagrad"], {"momentum": 0.9}, "momentum=0.9 has no effect, since Adagrad has none"),
        (build_grouped_adamw, {"adam_beta2": 0.9}, "adam_beta2 has no effect with optimizer='custom'"),
        (build_matrix_muon, {"rate_factors": {}, "budget": 50}, "cannot create another Muon"),
        (sharpscape.KFAC, {}, "KFAC would record the trials"),
    ],
)
def test_tune_rejects_optimizer_that_it_cannot_reproduce(build_optimizer, options, message):
    model = build_mlp()
    with pytest.raises(InputError, match=message):
        sharpscape.tune(model, *generate_clusters(20, 20), optimizer=build_optimizer(model), **options)


def test_recipe_save_rejects_setting_without_json_form(tmp_path):
    model = build_mlp()
    optimizer = optim.SGD([{"params": model.parameters(), "state_dtype": torch.float16}])
    recipe = tune_fixed_recipe(model, *generate_clusters(20), optimizer)
    with pytest.raises(InputError, match="'state_dtype' of SGD is a dtype that a file cannot store"):
        recipe.save(tmp_path / "recipe.json")


def test_loaded_recipe_names_optimizer_class_that_is_not_imported(tmp_path):
    model = nn.Linear(16, 4)
    record = tune_fixed_recipe(model, *generate_clusters(20), optim.SGD(model.parameters())).to_dict()
    custom_optimizer = record["custom_optimizer"] | {"class_path": "my_package.Lion"}
    (tmp_path / "recipe.json").write_text(
        json.dumps({"optimizer": "custom", "custom_optimizer": custom_optimizer})
    )
    with pytest.raises(InputError, match="my_package.Lion; import that class"):
        Recipe.load(tmp_path / "recipe.json").build(model, 1)


class WarmupSGD(optim.Optimizer):
    """Takes no closure, and counts its steps in an attribute."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})
        self.step_count = 0

    @torch.no_grad()
    def step(self):
        self.step_count += 1
        for group in self.param_groups:
            for weight in group["params"]:
                weight.sub_(weight.grad, alpha=group["lr"] * min(1, self.step_count / 20))


def test_optimizer_without_closure_resumes_its_attributes(tmp_path):
    model = build_mlp()
    data = generate_clusters(40, 20)
    recipe = tune_fixed_recipe(model, data[0], WarmupSGD(model.parameters())).changed(epochs=3)
    resumed_model = copy.deepcopy(model)
    sharpscape.train(model, *data, recipe)

    def interrupt(history):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sharpscape.train(resumed_model, *data, recipe, out=tmp_path, after_epoch=interrupt)
    sharpscape.train(resumed_model, *data, recipe, out=tmp_path)
    torch.testing.assert_close(resumed_model.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "settings", [{"optimizer": "adamw"}, {"optimizer": "sam", "base_optimizer": "custom"}]
)
def test_recipe_keeps_undecayed_parameters_with_another_optimizer(settings):
    model = build_mlp()
    recipe = tune_fixed_recipe(model, *generate_clusters(20), build_grouped_adamw(model)).changed(**settings)
    decays = {
        weight: group["weight_decay"]
        for group in recipe.make_optimizer(model).param_groups
        for weight in group["params"]
    }
    assert (decays[model[0].bias], decays[model[0].weight]) == (0, 0.2)


def test_recipe_trains_parameters_that_were_frozen_when_it_was_tuned(tmp_path):
    model = build_mlp()
    model[0].requires_grad_(False)
    optimizer = optim.AdamW(model[2].parameters(), betas=(0.8, 0.95), weight_decay=np.float32(0.5))
    tune_fixed_recipe(model, *generate_clusters(20), optimizer).save(tmp_path / "recipe.json")
    groups = Recipe.load(tmp_path / "recipe.json").make_optimizer(model.requires_grad_(True)).param_groups
    assert [(len(group["params"]), group["betas"]) for group in groups] == [(2, (0.8, 0.95))] * 2
