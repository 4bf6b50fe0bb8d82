"""Small copies of the architectures in examples/, against the losses of their libraries."""

import copy
from functools import partial

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from torch.utils.data import DataLoader

import sharpscape
from sharpscape.losses.adapters import LossSpec
from sharpscape.losses.inference import infer_loss_adapter
from tests.reference.published_models import VOCABULARY_SIZE, build_mixtral

pytestmark = pytest.mark.usefixtures("device")


def collate_with_padding(items):
    token_ids = torch.nn.utils.rnn.pad_sequence([item["ids"] for item in items], batch_first=True)
    if "label" in items[0]:
        labels = torch.tensor([item["label"] for item in items])
    else:
        labels = token_ids.masked_fill(token_ids == 0, -100)
    return transformers.BatchEncoding(
        {"input_ids": token_ids, "attention_mask": (token_ids > 0).long(), "labels": labels}
    )


def build_text_problem(is_classifier):
    """Return a model, its data, and a function that computes a model's mean loss with its library."""
    items = [{"ids": torch.randint(1, 30, (3 + index % 5,))} for index in range(13)]
    sizes = {"vocab_size": 30, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    if is_classifier:
        items = [item | {"label": index % 2} for index, item in enumerate(items)]
        config = transformers.DistilBertConfig(
            **sizes, hidden_dim=8, max_position_embeddings=8, initializer_range=0.5
        )
        model = transformers.DistilBertForSequenceClassification(config)
    else:
        config = transformers.GPT2Config(
            **sizes, n_positions=8, initializer_range=0.5, bos_token_id=0, eos_token_id=0
        )
        model = transformers.GPT2LMHeadModel(config)
    loader = DataLoader(items, 4, shuffle=True, collate_fn=collate_with_padding)
    return model, loader, lambda model: model(**collate_with_padding(items)).loss


def build_image_problem():
    model = timm.create_model("resnet18", num_classes=3, channels=(4, 4, 8, 8), zero_init_last=False)
    inputs = torch.randn(6, 3, 32, 32)
    targets = torch.randint(3, (6,))
    return model, (inputs, targets), lambda model: F.cross_entropy(model(inputs), targets)


for_each_library = pytest.mark.parametrize(
    "build_problem",
    [
        build_image_problem,
        partial(build_text_problem, is_classifier=True),
        partial(build_text_problem, is_classifier=False),
    ],
    ids=["timm", "bert", "gpt2"],
)


@for_each_library
def test_sharpness_matches_library_loss_at_maximum(build_problem):
    model, data, compute_library_loss = build_problem()
    (plane,) = sharpscape.sharpness(model, data, planes=1).planes
    delta, eta = sharpscape.directions(model, plane.seed)
    perturbed_model = copy.deepcopy(model).eval()
    for name, parameter in perturbed_model.named_parameters():
        parameter.data += plane.alpha * delta[name] + plane.beta * eta[name]
    assert plane.loss == pytest.approx(compute_library_loss(perturbed_model).item(), rel=1e-4)


@for_each_library
def test_hessian_matches_library_curvature_along_eigenvector(build_problem):
    model, data, compute_library_loss = build_problem()
    result = sharpscape.hessian(model, data, trace=False)
    parameters = list(model.eval().parameters())
    eigenvector = list(result.eigenvectors[0].values())
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        gradients = torch.autograd.grad(compute_library_loss(model), parameters, create_graph=True)
    products = torch.autograd.grad(gradients, parameters, eigenvector)
    curvature = sum((product * part).sum() for product, part in zip(products, eigenvector, strict=True))
    assert result.eigenvalues[0] == pytest.approx(curvature.item(), rel=1e-3)


@pytest.mark.parametrize("label_smoothing", [0.0, 0.1])
def test_sharpness_scores_next_token_with_given_cross_entropy(label_smoothing):
    config = transformers.GPT2Config(vocab_size=9, n_positions=6, n_embd=8, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config).eval()
    tokens = torch.randint(9, (5, 6))
    criterion = torch.nn.CrossEntropyLoss(label_smoothing=label_smoothing)
    expected = criterion(model(tokens).logits[:, :-1].mT, tokens[:, 1:]).item()
    items = [{"input_ids": row, "labels": row} for row in tokens]
    result = sharpscape.sharpness(model, items, planes=1, loss=criterion)
    assert result.center_loss == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("criterion", [None, torch.nn.CrossEntropyLoss()])
def test_loss_adapter_scores_next_token_for_untrained_model_with_auxiliary_loss(seed, criterion):
    torch.manual_seed(seed)
    model = build_mixtral(output_router_logits=criterion is not None, router_aux_loss_coef=1.0).eval()
    tokens = torch.randint(VOCABULARY_SIZE, (4, 40))
    batch = {"input_ids": tokens, "labels": tokens}
    adapter = infer_loss_adapter(LossSpec(criterion), model, batch, 4, torch.device("cpu"), torch.float32)
    expected = F.cross_entropy(model(tokens).logits[:, :-1].mT, tokens[:, 1:], reduction="none")
    torch.testing.assert_close(adapter.compute_losses(model, batch, 4).sums, expected.sum(1))
