"""Each format of inputs and targets gives the same loss, or an error that names the cause."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import build_mlp, compute_center_loss, generate_clusters
from torch import nn
from torch.utils.data import (
    default_collate,
)

import sharpscape

pytestmark = pytest.mark.usefixtures("device")

TOKEN_MODEL_SIZES = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture
def data():
    return generate_clusters(42)[0]


@pytest.fixture
def token_ids():
    return torch.randint(1, 20, (12, 6))


@pytest.fixture
def gpt2():
    options = {"n_positions": 6, "initializer_range": 0.5, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**TOKEN_MODEL_SIZES, **options)).eval()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda ids, labels: (ids, labels),
        lambda ids, labels: (ids[:, :-1], labels[:, 1:]),
        lambda ids, labels: [({"input_ids": x}, y) for x, y in zip(ids, labels, strict=True)],
        lambda ids, labels: [{"input_ids": x, "label": y} for x, y in zip(ids, labels, strict=True)],
        lambda ids, labels: [{"input_ids": x, "targets": y.int()} for x, y in zip(ids, labels, strict=True)],
    ],
    ids=["pair", "already shifted", "dict and labels", "label", "int32 targets"],
)
@pytest.mark.parametrize("prompt_length", [0, 3])
def test_loss_uses_next_token_for_causal_model(gpt2, token_ids, wrap, prompt_length):
    labels = token_ids.clone()
    labels[:, :prompt_length] = -100
    expected = gpt2(token_ids, labels=labels).loss.item()
    assert compute_center_loss(gpt2, wrap(token_ids, labels)) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "criterion",
    [
        lambda output, target: F.cross_entropy(output, target, ignore_index=0),
        lambda output, target: F.cross_entropy(output[..., :-1], target[:, 1:]),
        nn.CrossEntropyLoss(ignore_index=0),
    ],
    ids=["function", "function that shifts", "ignore_index"],
)
def test_loss_shifts_targets_once_for_any_criterion(gpt2, token_ids, criterion):
    labels = token_ids.clone()
    if isinstance(criterion, nn.Module):
        labels[:, :2] = 0
    expected = gpt2(token_ids, labels=labels.where(labels > 0, -100)).loss.item()
    assert compute_center_loss(gpt2, (token_ids, labels), loss=criterion) == pytest.approx(expected, rel=1e-4)


class TokenModel(nn.Embedding):
    def __init__(self, mix_positions):
        super().__init__(20, 20)
        self.mix_positions = mix_positions

    def forward(self, token_ids):
        return self.mix_positions(super().forward(token_ids).mT)


@pytest.mark.parametrize(
    "mix_positions",
    [lambda logits: logits, lambda logits: logits.cumsum(2) - logits],
    ids=["autoencoder", "shifts its input"],
)
def test_loss_uses_same_token_for_model_without_next_token_task(token_ids, mix_positions):
    model = TokenModel(mix_positions)
    expected = F.cross_entropy(model(token_ids), token_ids).item()
    assert compute_center_loss(model, (token_ids, token_ids)) == pytest.approx(expected, rel=1e-5)


def test_token_shift_detection_ignores_labels_among_inputs(token_ids):
    config = transformers.BertConfig(**TOKEN_MODEL_SIZES, intermediate_size=8, initializer_range=0.5)
    model = transformers.BertForTokenClassification(config).eval()
    labels = token_ids % 2
    items = [({"input_ids": x, "labels": y}, y) for x, y in zip(token_ids, labels, strict=True)]
    assert compute_center_loss(model, items) == pytest.approx(
        model(token_ids, labels=labels).loss.item(), rel=1e-5
    )


def test_train_uses_next_token_loss_for_tensor_pair(gpt2, token_ids):
    run = sharpscape.train(gpt2, (token_ids, token_ids), (token_ids, token_ids), epochs=1)
    assert run.history[0].valid_loss == pytest.approx(gpt2(token_ids, labels=token_ids).loss.item(), rel=1e-4)


@pytest.mark.parametrize("padding", [slice(0), slice(2), slice(4, None)], ids=["none", "left", "right"])
def test_loss_uses_same_token_for_bidirectional_model(token_ids, padding):
    model = transformers.BertForMaskedLM(transformers.BertConfig(**TOKEN_MODEL_SIZES, intermediate_size=8))
    mask = torch.ones_like(token_ids)
    mask[:, padding] = 0
    items = [({"input_ids": x, "attention_mask": m}, x) for x, m in zip(token_ids, mask, strict=True)]
    expected = model.eval()(token_ids, mask, labels=token_ids).loss.item()
    assert compute_center_loss(model, items) == pytest.approx(expected, rel=1e-5)


def test_model_call_passes_labels_to_encoder_decoder_model(token_ids):
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=20, decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config).eval()
    expected = model(token_ids, labels=token_ids).loss.item()
    assert compute_center_loss(model, (token_ids, token_ids)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "criterion",
    [
        nn.MSELoss(),
        F.smooth_l1_loss,
        nn.BCEWithLogitsLoss(),
        lambda output, target: (output - target).square().mean(),
        lambda output, target: (output / (target + 1) - 1).abs().mean(),
        lambda output, target: (-target + output).square().mean(),
        lambda output, target: F.gaussian_nll_loss(output, target, 1.0),
        lambda output, target: (output - target).square().mean().sqrt(),
    ],
)
@pytest.mark.parametrize("column", ["output", "target"])
@pytest.mark.filterwarnings("ignore:Using a target size")
def test_loss_aligns_output_when_shapes_differ_in_unit_axes(data, criterion, column):
    model = nn.Linear(16, 1) if column == "output" else nn.Sequential(nn.Linear(16, 1), nn.Flatten(0))
    targets = torch.rand(42)
    expected = criterion(model(data[0]).flatten(), targets).item()
    given_targets = targets if column == "output" else targets[:, None]
    assert compute_center_loss(model, (data[0], given_targets), loss=criterion) == pytest.approx(
        expected, rel=1e-5
    )


def test_loss_keeps_output_shape_when_criterion_squeezes_it(data):
    model = nn.Linear(16, 1)
    targets = torch.rand(42)
    loss = compute_center_loss(model, (data[0], targets), loss=lambda y, t: F.mse_loss(y[:, 0], t))
    assert loss == pytest.approx(F.mse_loss(model(data[0])[:, 0], targets).item(), rel=1e-5)


@pytest.mark.parametrize(
    ("output_count", "target_shape", "options"),
    [
        (3, (42, 1), {"loss": nn.MSELoss()}),
        (4, (42,), {"loss": nn.L1Loss()}),
        (1, (42, 3), {"loss": F.mse_loss}),
        (1, (42,), {"batch_loss": lambda model, batch: (model(batch[0]) - batch[1]).square()}),
        (1, (42,), {"batch_loss": lambda model, batch: F.mse_loss(model(batch[0]), batch[1])}),
    ],
)
@pytest.mark.filterwarnings("ignore:Using a target size")
def test_loss_rejects_broadcast_that_alignment_cannot_prevent(data, output_count, target_shape, options):
    model = nn.Linear(16, output_count)
    data = data[0], torch.rand(target_shape)
    with pytest.raises(sharpscape.InputError, match="would broadcast"):
        sharpscape.sharpness(model, data, **options)
    with pytest.raises(sharpscape.InputError, match="would broadcast"):
        sharpscape.train(model, data, data, **options)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int16, torch.uint8])
def test_loss_accepts_narrow_integer_labels(data, dtype):
    model = build_mlp()
    narrow_data = data[0], data[1].to(dtype)
    run = sharpscape.train(model, narrow_data, narrow_data, epochs=1)
    expected = F.cross_entropy(model(data[0]), data[1]).item()
    assert run.history[0].valid_loss == pytest.approx(expected, rel=1e-5)
    assert compute_center_loss(model, narrow_data) == pytest.approx(expected, rel=1e-5)


class DictInputModel(nn.Linear):
    def forward(self, features):
        return super().forward(features["left"] + features["right"])


@pytest.mark.parametrize("as_pair", [True, False])
def test_model_call_passes_dict_whole_when_forward_lacks_its_keys(data, as_pair):
    model = DictInputModel(16, 4)
    features = [{"left": row, "right": 2 * row} for row in data[0]]
    pairs = list(zip(features, data[1], strict=True))
    items = pairs if as_pair else [inputs | {"label": target} for inputs, target in pairs]
    expected = F.cross_entropy(model(default_collate(features)), data[1]).item()
    assert compute_center_loss(model, items) == pytest.approx(expected, rel=1e-5)
