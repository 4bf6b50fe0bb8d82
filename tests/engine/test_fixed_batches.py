"""Losses that depend on their batch are measured on batches that are formed once."""

import copy
import itertools
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import build_mlp, generate_clusters, train_briefly
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

import sharpscape
from sharpscape.data import units

pytestmark = pytest.mark.usefixtures("device")

CLASS_WEIGHTS = torch.tensor([0.1, 1.0, 2.0, 7.0])


def compute_infonce(output, target):
    logits = F.normalize(output, dim=1) @ F.normalize(output + 0.5, dim=1).T / 0.2
    return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device), reduction="none")


def compute_batch_dice(output, target):
    probabilities = output.softmax(1)
    one_hot = F.one_hot(target, 4)
    return 1 - ((2 * (probabilities * one_hot).sum(0) + 1) / ((probabilities + one_hot).sum(0) + 1)).mean()


def compute_rare_pair_losses(output, target):
    """Couples only the examples of class 3, of which a batch of four seldom has two."""
    is_pair = (target[:, None] == 3) & (target == 3)
    distances = (output[:, None] - output).square().sum(2)
    return F.cross_entropy(output, target, reduction="none") + 0.1 * (distances * is_pair).sum(1)


def compute_weighted_mean(output, target):
    return F.cross_entropy(output, target, weight=CLASS_WEIGHTS.to(output))


def compute_hardest_mean(output, target):
    """A plain mean in any batch of up to 24 examples."""
    losses = F.cross_entropy(output, target, reduction="none")
    return losses.topk(min(24, len(losses))).values.mean()


CRITERIA = [
    compute_hardest_mean,
    compute_infonce,
    compute_batch_dice,
    compute_rare_pair_losses,
    compute_weighted_mean,
]


@pytest.fixture
def data():
    """Sorted by class."""
    inputs, targets = generate_clusters(203)[0]
    order = targets.argsort()
    return inputs[order], targets[order]


@pytest.fixture
def model(data):
    return train_briefly(build_mlp(8), data, steps=10).eval()


def make_batches(example_count, batch_size):
    return units.unstack_batches(units.make_fixed_batches(np.arange(example_count), batch_size))


def compute_reference_loss(model, data, criterion, batches, parameters=None):
    """The mean of the batches' losses, weighted by their sizes."""
    total = 0
    for batch in batches:
        output = torch.func.functional_call(model, parameters or {}, data[0][batch])
        total = total + len(batch) * criterion(output, data[1][batch]).mean()
    return total / sum(map(len, batches))


@torch.no_grad()
def compute_reference_sharpness(model, data, criterion, batches, seed):
    delta, eta = sharpscape.directions(model, seed)
    losses = {}
    for row, column in itertools.product(range(-5, 6), repeat=2):
        if row**2 + column**2 <= 25:
            steps = {name: 0.05 * (row * delta[name] + column * eta[name]) for name in delta}
            parameters = {name: weight + steps[name] for name, weight in model.named_parameters()}
            losses[row, column] = compute_reference_loss(model, data, criterion, batches, parameters).item()
    return 100 * (max(losses.values()) - losses[0, 0]) / (1 + losses[0, 0])


@pytest.mark.parametrize("criterion", CRITERIA)
@pytest.mark.parametrize("keyword", ["loss", "batch_loss"])
def test_sharpness_matches_plain_loop_for_coupled_loss(model, data, criterion, keyword):
    functions = {"loss": criterion, "batch_loss": lambda model, batch: criterion(model(batch[0]), batch[1])}
    result = sharpscape.sharpness(model, data, planes=1, batch_size=32, **{keyword: functions[keyword]})
    expected = compute_reference_sharpness(
        model, data, criterion, make_batches(203, 32), result.planes[0].seed
    )
    assert result.value == pytest.approx(expected, rel=1e-3)
    assert (result.execution.fixed_batches, result.execution.batch_size) == (True, 32)
    assert result.examples == result.planes[0].examples == 203


def test_sharpness_modes_match_exhaustive_for_contrastive_loss(model):
    data = generate_clusters(400)[0]
    measure = partial(sharpscape.sharpness, model, data, loss=compute_infonce, batch_size=50)
    expected = [plane.value for plane in measure(planes=4, exhaustive=True).planes]
    assert [plane.value for plane in measure(planes=4).planes] == pytest.approx(expected, rel=1e-4)
    for result in (measure(planes=4, examples=100), measure(tolerance=0.5)):
        assert np.mean([plane.value for plane in result.planes[:4]]) == pytest.approx(
            np.mean(expected), rel=0.2
        )


@pytest.mark.parametrize(
    ("given_size", "loader_size", "expected"), [(16, 50, 16), (None, 50, 50), (None, None, 128)]
)
def test_fixed_batch_size_is_option_then_loader_then_default(model, data, given_size, loader_size, expected):
    source = DataLoader(TensorDataset(*data), loader_size, shuffle=True) if loader_size else data
    result = sharpscape.sharpness(
        model, source, planes=1, loss=compute_infonce, batch_size=given_size, seed=5
    )
    assert result.execution.batch_size == expected
    expected_loss = compute_reference_loss(model, data, compute_infonce, make_batches(203, expected))
    assert result.center_loss == pytest.approx(expected_loss.item(), rel=1e-5)


def test_fixed_batches_follow_custom_batch_sampler(model, data):
    batches = [list(range(start, 200, 7)) for start in range(7)]
    loader = DataLoader(TensorDataset(*data), batch_sampler=batches)
    result = sharpscape.sharpness(model, loader, planes=1, loss=compute_infonce)
    expected_loss = compute_reference_loss(model, data, compute_infonce, batches)
    assert result.center_loss == pytest.approx(expected_loss.item(), rel=1e-5)


def test_group_matches_separate_measurement_with_batch_statistics(data):
    model = nn.Sequential(nn.Linear(16, 4), nn.BatchNorm1d(4, track_running_stats=False))
    labels = torch.arange(203) % 2
    result = sharpscape.sharpness(model, data, planes=1, by=labels, batch_size=32)
    separate_result = sharpscape.sharpness(model, (data[0][1::2], data[1][1::2]), planes=1, batch_size=32)
    assert result.groups[1].value == pytest.approx(separate_result.value, rel=1e-5)


def test_landscape_uses_fixed_batches_of_sharpness(model, data):
    options = {"loss": compute_batch_dice, "batch_size": 32}
    (plane,) = sharpscape.sharpness(model, data, planes=1, **options).planes
    surface = sharpscape.landscape(model, data, radius=0.25, points=11, seed=plane.seed, **options)
    assert surface.sharpness().value == pytest.approx(plane.value, rel=1e-4)


def test_hessian_matches_dense_hessian_on_fixed_batches(model, data):
    reference = copy.deepcopy(model).double()
    weights = dict(reference.named_parameters())

    def compute_loss(vector):
        parts = vector.split([weight.numel() for weight in weights.values()])
        parameters = {name: part.view_as(weights[name]) for name, part in zip(weights, parts, strict=True)}
        float64_data = data[0].double(), data[1]
        return compute_reference_loss(
            reference, float64_data, compute_batch_dice, make_batches(203, 32), parameters
        )

    center = nn.utils.parameters_to_vector(weights.values())
    dense_hessian = torch.autograd.functional.hessian(compute_loss, center)
    result = sharpscape.hessian(model, data, loss=compute_batch_dice, batch_size=32)
    assert result.eigenvalues[0] == pytest.approx(torch.linalg.eigvalsh(dense_hessian)[-1].item(), rel=1e-3)
    assert result.trace == pytest.approx(dense_hessian.trace().item(), abs=4 * result.trace_stderr)


@pytest.mark.parametrize(
    ("measure", "options"),
    [
        (sharpscape.adaptive_sharpness, {"rho": 1e-6, "steps": 2}),
        (sharpscape.adaptive_sharpness, {"rho": 1e-6, "case": "average", "draws": 4}),
        (sharpscape.keskar_sharpness, {"epsilon": 1e-8, "steps": 2, "examples": 100}),
    ],
)
def test_rise_vanishes_in_tiny_neighborhood_for_contrastive_loss(model, data, measure, options):
    result = measure(model, data, loss=compute_infonce, batch_size=48, **options)
    assert result.execution.fixed_batches
    assert abs(result.value) < 1e-3


@pytest.mark.expects_fallback("batch_size", "device_cache", "plane_count")  # none changes the value
def test_engine_rejects_fixed_batches_when_out_of_memory(model, data, limit_batch_size):
    limit_batch_size(model, 100)
    for measure in (sharpscape.sharpness, sharpscape.hessian):
        with pytest.raises(sharpscape.InputError, match="a batch of 128 does not fit"):
            measure(model, data, loss=compute_infonce)


def test_resume_rejects_another_fixed_batch_size(model, data, tmp_path):
    options = {"planes": 1, "loss": compute_batch_dice, "out": tmp_path / "planes.json"}
    expected = sharpscape.sharpness(model, data, batch_size=100, **options)
    assert sharpscape.sharpness(model, data, batch_size=100, **options).value == expected.value
    with pytest.raises(sharpscape.InputError, match="batches differ"):
        sharpscape.sharpness(model, data, batch_size=101, **options)


class MaskingCollator:
    def __init__(self, draw_uniform, generator=None):
        self.draw_uniform = draw_uniform
        self.generator = generator

    def __call__(self, items):
        inputs, targets = default_collate(items)
        noise = torch.as_tensor(self.draw_uniform(self.generator, inputs.shape))
        return inputs * (noise > 0.15), targets


@pytest.mark.parametrize(
    "collate",
    [
        MaskingCollator(lambda _, shape: torch.rand(shape)),
        MaskingCollator(lambda generator, shape: torch.rand(shape, generator=generator), torch.Generator()),
        MaskingCollator(lambda generator, shape: generator.random(shape), np.random.default_rng(0)),
        MaskingCollator(lambda _, shape: torch.rand(shape) + (random.random() > 0.2)),
    ],
    ids=["global", "torch", "numpy", "occasional"],
)
def test_random_collate_fn_gives_same_batches_at_every_point(model, data, collate):
    loader = DataLoader(TensorDataset(*data), 16, collate_fn=collate)
    result = sharpscape.sharpness(model, loader, planes=2, radius=1e-5)
    assert result.execution.fixed_batches
    assert result.value < 1e-3
    unmasked_loss = F.cross_entropy(model(data[0]), data[1]).item()
    assert result.center_loss != pytest.approx(unmasked_loss, rel=1e-4)
    assert sharpscape.sharpness(model, loader, planes=1, seed=1).center_loss == pytest.approx(
        result.center_loss
    )


def test_sharpness_rejects_collate_fn_that_cannot_be_seeded(model, data):
    collate = MaskingCollator(lambda _, shape: np.random.default_rng().random(shape))
    with pytest.raises(sharpscape.InputError, match="collate_fn gives different batches"):
        sharpscape.sharpness(model, DataLoader(TensorDataset(*data), 16, collate_fn=collate))


@pytest.mark.parametrize("masks_padding", [True, False])
def test_padding_needs_fixed_batches_only_if_it_changes_a_loss(masks_padding):
    """One sequence in twenty is short, so the first few examples show no padding."""
    items = [(torch.randn(2 if index % 20 == 3 else 6, 16), index % 4) for index in range(100)]

    def collate(batch):
        sequences, targets = zip(*batch, strict=True)
        padded = nn.utils.rnn.pad_sequence(sequences, batch_first=True)
        return padded, torch.tensor([len(sequence) for sequence in sequences]), torch.tensor(targets)

    class MeanPooling(nn.Linear):
        def forward(self, padded, lengths):
            return super().forward(padded.sum(1) / (lengths[:, None] if masks_padding else padded.shape[1]))

    result = sharpscape.sharpness(MeanPooling(16, 4), DataLoader(items, 8, collate_fn=collate), planes=1)
    assert result.execution.fixed_batches != masks_padding


def compute_summed_loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="sum")


def test_sharpness_uses_mean_for_batch_loss_that_sums(model, data):
    data = data[0][::10], data[1][::10]
    result = sharpscape.sharpness(model, data, planes=1, batch_loss=compute_summed_loss)
    assert result.value == pytest.approx(sharpscape.sharpness(model, data, planes=1).value, rel=1e-4)


def test_train_rejects_batch_loss_that_sums(model, data):
    with pytest.raises(sharpscape.InputError, match="the mean loss"):
        sharpscape.train(model, data, data, batch_loss=compute_summed_loss)


def test_train_validates_coupled_loss_on_fixed_batches_of_recipe_size(model, data):
    run = sharpscape.train(model, data, data, epochs=1, loss=compute_batch_dice)
    expected = compute_reference_loss(model, data, compute_batch_dice, make_batches(203, 32))
    assert run.history[0].valid_loss == pytest.approx(expected.item(), rel=1e-4)


@given(st.integers(2, 300), st.integers(2, 40))
def test_make_fixed_batches_covers_each_example_once(example_count, batch_size):
    batches = make_batches(example_count, batch_size)
    assert sorted(np.concatenate(batches)) == list(range(example_count))
    assert all(len(batch) == batch_size for batch in batches[:-1])


def test_make_fixed_batches_keeps_partition_of_stored_results():
    assert [batch.tolist() for batch in make_batches(10, 4)] == [[4, 6, 2, 7], [3, 5, 9, 0], [8, 1]]


def test_probing_detects_coupling_when_only_batch_sampler_forms_pairs(model):
    """Each identity has two examples, which a random batch almost never holds both of."""
    identities = torch.randperm(40_000) // 2
    data = torch.randn(40_000, 16), identities
    batches = identities.argsort().view(-1, 8).tolist()

    def compute_pair_distances(output, target):
        return ((output[:, None] - output).square().sum(2) * (target[:, None] == target)).sum(1)

    loader = DataLoader(TensorDataset(*data), batch_sampler=batches)
    result = sharpscape.sharpness(model, loader, planes=1, examples=16, loss=compute_pair_distances)
    assert result.execution.fixed_batches


@pytest.mark.parametrize(
    "options",
    [
        {"loss": lambda output, target: F.cross_entropy(output, target, reduction="sum")},
        {"batch_loss": compute_summed_loss},
        {"batch_loss": lambda model, batch: (compute_summed_loss(model, batch), len(batch[1]))},
    ],
)
def test_sharpness_uses_mean_for_summed_loss_with_random_collate_fn(model, data, options):
    loader = DataLoader(
        TensorDataset(*data), 50, collate_fn=MaskingCollator(lambda _, shape: torch.rand(shape))
    )
    expected = sharpscape.sharpness(model, loader, planes=1).value
    assert sharpscape.sharpness(model, loader, planes=1, **options).value == pytest.approx(expected, rel=1e-4)


def test_balanced_accuracy_pairs_each_example_with_its_label_on_fixed_batches(data):
    model = nn.Sequential(nn.Linear(16, 4), nn.BatchNorm1d(4, track_running_stats=False))
    run = sharpscape.train(model, data, data, epochs=1, learning_rate=0.1, choose_by="balanced_accuracy")
    is_correct = torch.zeros(203)
    for batch in make_batches(203, 32):
        is_correct[batch] = (model(data[0][batch]).argmax(1) == data[1][batch]).float()
    expected = np.mean([is_correct[data[1] == label].mean() for label in range(4)])
    assert run.history[0].valid_balanced_accuracy == pytest.approx(expected)
