"""Models as their libraries publish them, each against a plain loop over its own loss."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate

import sharpscape
from sharpscape.data.units import make_fixed_batches, unstack_batches
from tests.reference.published_models import add_lora, build_mixtral, generate_text_items

pytestmark = pytest.mark.usefixtures("device")

BATCH_SIZE = 4


def compute_own_loss(model, batch):
    return model(**batch).loss


def assert_matches_loop(model, items, compute_loss=compute_own_loss, collate=default_collate, **options):
    """Compare the loss at θ* and at a plane's maximum. `compute_loss` returns a batch's mean."""
    result = sharpscape.sharpness(
        model, DataLoader(items, BATCH_SIZE, collate_fn=collate), planes=1, **options
    )
    indices = np.arange(len(items))
    is_fixed = result.execution.fixed_batches
    batches = unstack_batches(make_fixed_batches(indices, BATCH_SIZE)) if is_fixed else [indices]

    @torch.no_grad()
    def compute_mean_loss(model):
        return np.mean([compute_loss(model, collate([items[index] for index in batch])) for batch in batches])

    model = copy.deepcopy(model).eval()
    assert result.center_loss == pytest.approx(compute_mean_loss(model), rel=2e-5)
    (plane,) = result.planes
    delta, eta = sharpscape.directions(model, plane.seed, trainable_only=options.get("trainable_only", False))
    for name, parameter in model.named_parameters():
        parameter.data += plane.alpha * delta[name] + plane.beta * eta[name]
    assert plane.loss == pytest.approx(compute_mean_loss(model), rel=2e-5)
    assert plane.value > 0
    return result


def test_t5_with_adapter_and_no_task_type():
    config = transformers.T5Config(
        vocab_size=30, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    model = add_lora(transformers.T5ForConditionalGeneration(config), ["q", "v"])
    items = [item | {"labels": item["labels"][:5].flip(0)} for item in generate_text_items(8)]
    assert not assert_matches_loop(model, items, trainable_only=True).execution.fixed_batches


def test_whisper_with_adapter_and_no_task_type():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    config = transformers.WhisperConfig(
        vocab_size=30,
        num_mel_bins=4,
        d_model=8,
        max_source_positions=5,
        init_std=0.5,
        **{f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()},
        **{f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "decoder_start")},
    )
    model = add_lora(transformers.WhisperForConditionalGeneration(config), ["q_proj", "v_proj"])
    items = [
        {"input_features": torch.randn(4, 10), "labels": item["labels"]} for item in generate_text_items(8)
    ]
    assert not assert_matches_loop(model, items, trainable_only=True).execution.fixed_batches


def collate_speech(items):
    return {
        "input_values": pad_sequence([waveform for waveform, _ in items], batch_first=True),
        "labels": pad_sequence([labels for _, labels in items], batch_first=True, padding_value=-100),
    }


@pytest.mark.parametrize("has_equal_lengths", [True, False])
def test_wav2vec2_with_summed_ctc_loss(has_equal_lengths):
    config = transformers.Wav2Vec2Config(
        vocab_size=6,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
        conv_dim=(4,),
        conv_stride=(4,),
        conv_kernel=(4,),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        initializer_range=0.5,
    )
    lengths = [60 if has_equal_lengths else 60 + 8 * index for index in range(8)]
    items = [
        (torch.randn(length), torch.randint(1, 6, (2 + index % 3,))) for index, length in enumerate(lengths)
    ]
    result = assert_matches_loop(
        transformers.Wav2Vec2ForCTC(config),
        items,
        lambda model, batch: model(**batch).loss / len(batch["labels"]),
        collate_speech,
    )
    assert result.execution.fixed_batches != has_equal_lengths


class FrameClassifier(nn.Linear):
    def __init__(self, is_batch_first):
        super().__init__(3, 6)
        self.is_batch_first = is_batch_first

    def forward(self, frames):
        log_probabilities = super().forward(frames).log_softmax(2)
        return log_probabilities if self.is_batch_first else log_probabilities.transpose(0, 1)


@pytest.mark.parametrize("is_batch_first", [True, False])
@pytest.mark.parametrize("has_lengths", [True, False])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_ctc_criterion(is_batch_first, has_lengths, reduction):
    criterion = nn.CTCLoss(reduction=reduction)

    def collate_with_lengths(items):
        frames, targets = zip(*items, strict=True)
        lengths = [torch.tensor([len(row) for row in rows]) for rows in (frames, targets)]
        padded_targets = torch.cat(targets) if has_lengths else pad_sequence(targets, batch_first=True)
        return pad_sequence(frames, batch_first=True), padded_targets, *(lengths if has_lengths else ())

    def compute_loss(model, batch):
        frames, targets, *lengths = batch
        output = model(frames).transpose(0, 1) if is_batch_first else model(frames)
        lengths = lengths or [torch.full((len(frames),), len(output)), (targets > 0).sum(1)]
        return criterion(output, targets, *lengths) / (len(frames) if reduction == "sum" else 1)

    # As many frames as some batches have examples.
    frame_counts = [4 + (index % 5) * has_lengths for index in range(8)]
    items = [
        (torch.randn(count, 3), torch.randperm(5)[: 1 + index % 3] + 1)
        for index, count in enumerate(frame_counts)
    ]
    result = assert_matches_loop(
        FrameClassifier(is_batch_first), items, compute_loss, collate_with_lengths, loss=criterion
    )
    assert not result.execution.fixed_batches


def generate_masks(size):
    """Return 8 masks of 3 classes, each with another share of ignored pixels."""
    masks = torch.randint(3, (8, size, size))
    return masks.masked_fill(torch.rand(masks.shape) < torch.linspace(0, 0.9, 8)[:, None, None], 255)


def test_segformer_with_ignored_pixels():
    config = transformers.SegformerConfig(
        num_labels=3,
        num_encoder_blocks=1,
        **{"depths": [1], "sr_ratios": [1], "hidden_sizes": [8], "patch_sizes": [7], "strides": [4]},
        **{"num_attention_heads": [1], "mlp_ratios": [1], "decoder_hidden_size": 8, "initializer_range": 0.5},
    )
    items = [{"pixel_values": torch.randn(3, 16, 16), "labels": mask} for mask in generate_masks(16)]
    assert_matches_loop(transformers.SegformerForSemanticSegmentation(config), items)


def test_torchvision_segmentation_output():
    backbone = torchvision.models._utils.IntermediateLayerGetter(
        nn.Sequential(nn.Conv2d(3, 8, 3)), {"0": "out"}
    )
    model = torchvision.models.segmentation.FCN(backbone, torchvision.models.segmentation.fcn.FCNHead(8, 3))
    items = [(torch.randn(3, 8, 8), mask) for mask in generate_masks(8)]
    criterion = nn.CrossEntropyLoss(ignore_index=255)
    result = assert_matches_loop(
        model, items, lambda model, batch: criterion(model(batch[0])["out"], batch[1]), loss=criterion
    )
    assert not result.execution.fixed_batches


class TwoHeads(nn.Linear):
    def __init__(self, pack_outputs):
        super().__init__(5, 6)
        self.pack_outputs = pack_outputs

    def forward(self, inputs):
        return self.pack_outputs(super().forward(inputs).split(3, 1))


@pytest.mark.parametrize(
    ("pack_outputs", "keys"),
    [(tuple, (0, 1)), (lambda parts: dict(zip(("logits", "aux"), parts, strict=True)), ("logits", "aux"))],
)
def test_loss_function_of_whole_output(pack_outputs, keys):
    def compute_loss(output, target):
        return F.cross_entropy(output[keys[0]], target) + 0.4 * output[keys[1]].square().mean()

    items = [(torch.randn(5), index % 3) for index in range(8)]
    model = TwoHeads(pack_outputs)
    assert_matches_loop(
        model, items, lambda model, batch: compute_loss(model(batch[0]), batch[1]), loss=compute_loss
    )

    def compute_first_loss(model, batch):
        return F.cross_entropy(model(batch[0])[keys[0]], batch[1])

    assert_matches_loop(
        model, items, compute_first_loss, loss=lambda logits, target: F.cross_entropy(logits, target)
    )


def test_mixture_of_experts_with_small_router_loss():
    model = build_mixtral(initializer_range=0.5, output_router_logits=True, router_aux_loss_coef=0.001)
    assert_matches_loop(model, generate_text_items(8))


def test_language_model_with_packed_sequences():
    items = [{"input_ids": list(range(1, 3 + index % 2))} for index in range(8)]
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            vocab_size=9,
            hidden_size=8,
            intermediate_size=8,
            num_hidden_layers=1,
            num_attention_heads=2,
            initializer_range=0.5,
        )
    )
    result = assert_matches_loop(model, items, collate=transformers.DataCollatorWithFlattening())
    assert result.execution.fixed_batches
