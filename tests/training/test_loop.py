import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler
from training.runs import build_seeded_cnn

import sharpscape
from sharpscape import Recipe

pytestmark = pytest.mark.usefixtures("device")

TORCH_OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, momentum=0.9, weight_decay=0.3),
    "adam": lambda parameters: torch.optim.Adam(parameters, weight_decay=0.3),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, weight_decay=0.3),
}


class TokenModel(nn.Embedding):
    def __init__(self):
        super().__init__(5, 5)

    def forward(self, tokens):
        return super().forward(tokens).transpose(1, 2)


def build_linear_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(128, 4))


@pytest.mark.parametrize("name", TORCH_OPTIMIZERS)
@pytest.mark.parametrize("batching", [{"batch_size": 200}, {"batch_size": 70, "accumulate": 3}])
def test_train_matches_plain_loop_on_full_batch(splits, name, batching):
    (train_inputs, train_targets), (valid_inputs, valid_targets) = splits
    criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 5, 1, 0.2]))
    recipe = Recipe(name, 0.05, 0.95, epochs=10, schedule="1cycle", weight_decay=0.3, **batching)
    run = sharpscape.train(build_linear_model(), *splits, recipe, loss=criterion)
    assert len(run.history) == 10

    reference = build_linear_model()
    optimizer = TORCH_OPTIMIZERS[name](reference.parameters())
    shape = {"anneal_strategy": "linear", "div_factor": 10, "final_div_factor": 1e3, "three_phase": True}
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, 10, pct_start=0.45, **shape)
    for epoch in run.history:
        optimizer.zero_grad()
        train_loss = criterion(reference(train_inputs), train_targets)
        train_loss.backward()
        optimizer.step()
        valid_loss = criterion(reference(valid_inputs), valid_targets)
        assert epoch.train_loss == pytest.approx(train_loss.item(), rel=1e-3)
        assert epoch.valid_loss == pytest.approx(valid_loss.item(), rel=1e-3)
        assert epoch.learning_rate == pytest.approx(scheduler.get_last_lr()[0], rel=1e-3)
        scheduler.step()


@pytest.mark.parametrize("batching", [{"batch_size": 200}, {"batch_size": 70, "accumulate": 3}])
def test_train_matches_plain_loop_with_clipping_smoothing_and_adam_settings(splits, batching):
    (train_inputs, train_targets), (valid_inputs, valid_targets) = splits
    train_targets = train_targets.where(torch.arange(200) % 7 > 0, -100)
    class_weights = torch.tensor([1.0, 5, 1, 0.2])
    criterion = nn.CrossEntropyLoss(class_weights)
    settings = {"max_grad_norm": 1.0, "label_smoothing": 0.2, "adam_beta2": 0.5, "adam_epsilon": 0.01}
    recipe = Recipe("adamw", 0.02, epochs=10, choose_by="last", **settings, **batching)
    model = build_linear_model()
    run = sharpscape.train(model, (train_inputs, train_targets), splits[1], recipe, loss=criterion)

    reference = build_linear_model()
    optimizer = torch.optim.AdamW(reference.parameters(), 0.02, (0.9, 0.5), 0.01, weight_decay=0)
    norms = []
    for epoch in run.history:
        optimizer.zero_grad()
        logits = reference(train_inputs)
        F.cross_entropy(logits, train_targets, class_weights, label_smoothing=0.2).backward()
        norms.append(nn.utils.clip_grad_norm_(reference.parameters(), 1.0))
        optimizer.step()
        assert epoch.train_loss == pytest.approx(criterion(logits, train_targets).item(), rel=1e-4)
        assert epoch.valid_loss == pytest.approx(
            criterion(reference(valid_inputs), valid_targets).item(), rel=1e-4
        )
    assert min(norms) < 1 < max(norms)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=1e-3, atol=1e-5)


def test_train_smooths_labels_of_tokens():
    data = torch.randint(5, (20, 6)), torch.randint(5, (20, 6))
    model = TokenModel()
    reference = copy.deepcopy(model)
    sharpscape.train(model, data, data, Recipe("sgd", 1, epochs=1, label_smoothing=0.3))
    F.cross_entropy(reference(data[0]), data[1], label_smoothing=0.3).backward()
    torch.testing.assert_close(model.weight, reference.weight - reference.weight.grad)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": nn.MultiMarginLoss()}, "label_smoothing=0.1 needs .* the loss is MultiMarginLoss"),
        ({"loss": nn.NLLLoss()}, "the loss is NLLLoss"),
        ({"batch_loss": lambda model, batch: model(batch[0]).square()}, "computed by batch_loss"),
        ({"loss": nn.CrossEntropyLoss(label_smoothing=0.2)}, "label_smoothing=0.1 and the loss has 0.2"),
    ],
)
def test_train_rejects_label_smoothing_for_other_loss(splits, options, message):
    with pytest.raises(sharpscape.InputError, match=message):
        sharpscape.train(build_linear_model(), *splits, label_smoothing=0.1, **options)


def test_train_reaches_least_squares_solution_on_dict_batches():
    inputs = torch.randn(200, 3)
    targets = inputs @ torch.tensor([[1.0], [-2], [0.5]]) + 0.1 * torch.randn(200, 1)
    model = nn.Linear(3, 1, bias=False)
    examples = [{"x": x, "y": y} for x, y in zip(inputs, targets, strict=True)]
    recipe = Recipe("sgd", 0.1, epochs=20, schedule="1cycle")
    run = sharpscape.train(model, examples, examples, recipe, loss=nn.MSELoss())
    torch.testing.assert_close(
        model.weight.T, torch.linalg.lstsq(inputs, targets).solution, atol=0.01, rtol=0
    )
    assert run.history[-1].valid_accuracy is None


def test_train_redraws_dataset_noise_and_weighted_sampler_each_epoch(splits):
    (inputs, targets), valid_data = splits
    draws = []

    class NoisyDataset(TensorDataset):
        def __getitem__(self, index):
            noise = torch.rand(1).item()
            draws.append((index, noise))
            return inputs[index] + noise, targets[index]

    sampler = WeightedRandomSampler(torch.arange(200) >= 50, 50)
    loader = DataLoader(NoisyDataset(inputs, targets), 25, sampler=sampler)
    run = sharpscape.train(build_linear_model(), loader, valid_data, epochs=8)
    assert run.recipe.batch_size == 25
    assert len(set(draws)) == len(draws) == 8 * 50
    drawn_indices = {index for index, _ in draws}
    assert len(drawn_indices) > 125
    assert min(drawn_indices) >= 50


def test_train_applies_rate_factors_and_undecayed_layers(splits):
    model = build_seeded_cnn()
    initial = copy.deepcopy(model)
    recipe = Recipe(
        "adamw", 1e-5, 0, epochs=1, weight_decay=1e4, rate_factors={"0": 0, "1": 0}, undecayed=["4"]
    )
    sharpscape.train(model, *splits, recipe)
    assert torch.equal(model[1].running_var, initial[1].running_var)
    norm_ratios = [(model[index].weight.norm() / initial[index].weight.norm()).item() for index in (0, 4, 8)]
    assert norm_ratios == pytest.approx([1, 1, 0.9**7], abs=1e-3)


class ViewFlatten(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1)


@pytest.mark.parametrize(
    "build_layers",
    [
        lambda: [nn.Conv2d(3, 2, 3, padding=1), ViewFlatten()],
        lambda: [nn.Conv2d(3, 8, 1, stride=2), nn.Flatten()],
    ],
    ids=["view", "strided_pointwise"],
)
def test_train_supports_model_that_channels_last_breaks(build_layers):
    model = nn.Sequential(*build_layers(), nn.Linear(512, 9))
    data = torch.randn(9, 3, 16, 16), torch.arange(9)
    run = sharpscape.train(model, data, data, batch_size=4, epochs=5)
    assert run.history[-1].valid_loss < run.history[0].valid_loss
