from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import build_small_cnn
from torch import nn

from sharpscape.core.devices import resolve_device
from sharpscape.data.examples import TensorExamples
from sharpscape.data.sources import as_examples
from sharpscape.data.units import make_fixed_batches, unstack_batches
from sharpscape.measures.base import MeasureContext
from sharpscape.measures.baselines.atc import predict_accuracy
from sharpscape.measures.baselines.measure import BaselinesMeasure
from sharpscape.tasks.data import DataSplit

pytestmark = pytest.mark.usefixtures("device")

CLASSIFIER_COLUMNS = ("confidence", "margin", "atc")


def list_domains(example_count):
    """The two unseen domains differ in size, so that weighting them would change their mean."""
    return [("seen", "far", "far", "far", "noisy")[index % 5] for index in range(example_count)]


def compute_columns(model, train, valid, test, **options):
    splits = {}
    for name, data in (("train", train), ("valid", valid), ("test", test)):
        examples = TensorExamples(data) if isinstance(data, tuple) else as_examples(data)
        splits[name] = DataSplit(
            examples=examples, digest=name, fields={"domain": list_domains(len(examples))}
        )
    context = MeasureContext(
        model=model,
        splits=splits,
        device=resolve_device(),
        output_path=Path("unused.json"),
        history=[],
        **{"build_initial_model": None, "unseen_domains": ["far", "noisy", "absent"]} | options,
    )
    measure = BaselinesMeasure()
    return {column.name: column.value for column in measure.get_result_columns(measure.compute(context))}


def split_data(inputs, targets):
    return list(zip(inputs.tensor_split(3), targets.tensor_split(3), strict=True))


@torch.no_grad()
def assert_matches_definitions(columns, compute_logits, train, valid, test):
    margins = []
    for logits, label in zip(compute_logits(train[0]).tolist(), train[1].tolist(), strict=True):
        true_logit = logits.pop(label)
        margins.append(true_logit - max(logits))
    valid_probabilities = compute_logits(valid[0]).double().softmax(1)
    test_probabilities = compute_logits(test[0]).double().softmax(1)
    error_count = (valid_probabilities.argmax(1) != valid[1]).sum()
    threshold = sorted((valid_probabilities * valid_probabilities.log()).sum(1))[error_count]
    is_accepted = ((test_probabilities * test_probabilities.log()).sum(1) >= threshold).numpy()
    domains = np.array(list_domains(len(is_accepted)))
    expected = {
        "confidence": valid_probabilities.amax(1).mean().item(),
        "margin": np.percentile(margins, 10),
        "atc": (is_accepted[domains == "far"].mean() + is_accepted[domains == "noisy"].mean()) / 2,
    }
    assert {name: columns[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)


def test_classifier_columns_match_plain_loop(cnn, images):
    splits = split_data(images[0] + torch.randn_like(images[0]), images[1])
    columns = compute_columns(cnn, *splits)
    assert list(columns) == ["confidence", "margin", "parameter_norm", "distance_from_init", "atc"]
    assert 0 < columns["atc"] < 1
    assert_matches_definitions(columns, cnn.cpu(), *splits)


def test_model_with_batch_statistics_uses_fixed_batches_of_whole_split(images):
    model = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(128, track_running_stats=False), nn.Linear(128, 4))

    def compute_logits(inputs):
        logits = torch.empty(len(inputs), 4)
        for indices in unstack_batches(make_fixed_batches(np.arange(len(inputs)), 128)):
            logits[indices] = model.cpu()(inputs[indices])
        return logits

    train, valid, test = split_data(*images)
    assert_matches_definitions(compute_columns(model, train, valid, test), compute_logits, train, valid, test)
    single_example = valid[0][:1], valid[1][:1]
    assert 0.25 <= compute_columns(model, train, single_example, test)["confidence"] <= 1


def test_single_logit_is_scored_as_two_classes():
    model = nn.Linear(5, 1)
    splits = split_data(torch.randn(150, 5), torch.randint(2, (150,)))
    columns = compute_columns(model, *splits, loss=nn.BCEWithLogitsLoss())
    assert_matches_definitions(columns, lambda inputs: F.pad(model.cpu()(inputs), (1, 0)), *splits)


def test_hugging_face_classifier_is_scored_on_dict_batches():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=50, num_labels=3, initializer_range=0.5, **sizes)
    model = transformers.BertForSequenceClassification(config).eval()
    splits = split_data(torch.randint(1, 50, (60, 6)), torch.arange(60) % 3)
    datasets = [
        [{"input_ids": tokens, "labels": label} for tokens, label in zip(*split, strict=True)]
        for split in splits
    ]
    columns = compute_columns(model, *datasets)
    assert_matches_definitions(columns, lambda tokens: model.cpu()(tokens).logits, *splits)


def test_ignored_labels_do_not_enter_margin():
    logits = torch.tensor([[3.0, 1.0], [0.0, 9.0], [3.0, 1.0], [0.0, 9.0]])
    model = nn.Linear(2, 2, bias=False)
    nn.init.eye_(model.weight)
    data = logits, torch.tensor([0, -100, 0, -100])
    columns = compute_columns(model, data, data, data, unseen_domains=["far"])
    assert (columns["margin"], columns["atc"]) == (2, 1)


def test_constant_logits_give_validation_accuracy_as_atc():
    model = nn.Linear(3, 4)
    nn.init.zeros_(model.weight)
    nn.init.zeros_(model.bias)
    data = torch.randn(20, 3), torch.arange(20) % 4
    assert compute_columns(model, data, data, data)["atc"] == pytest.approx(0.25)


@pytest.mark.parametrize(("error_count", "expected"), [(0, 0.8), (2, 0.4), (4, 0)])
def test_atc_threshold_has_error_count_validation_scores_below_it(error_count, expected):
    assert predict_accuracy(np.arange(5) + 0.5, np.array([4.0, 2, 3, 1]), error_count) == expected


def test_norms_cover_tied_matrices_once_and_omit_vectors():
    def build_model(value):
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        model[1].weight = nn.init.constant_(model[0].weight, value)
        return model

    splits = split_data(torch.randn(12, 3), torch.arange(12) % 3)
    columns = compute_columns(build_model(2), *splits, build_initial_model=lambda: build_model(-1))
    assert (columns["parameter_norm"], columns["distance_from_init"]) == (9 * 2**2, 9 * 3**2)
    for build_initial_model in (None, build_small_cnn):
        columns = compute_columns(build_model(2), *splits, build_initial_model=build_initial_model)
        assert columns["distance_from_init"] is None


@pytest.mark.parametrize(
    ("model", "targets", "options"),
    [
        (nn.Linear(4, 4), torch.rand(30, 4), {"loss": nn.MSELoss()}),
        (nn.Linear(4, 4), torch.rand(30, 4).round(), {"loss": nn.BCEWithLogitsLoss()}),
        (nn.Linear(4, 1), torch.rand(30), {"loss": nn.BCEWithLogitsLoss()}),
        (nn.Linear(4, 4), torch.rand(30, 4).softmax(1), {}),
        (nn.Sequential(nn.Linear(4, 6), nn.Unflatten(1, (3, 2))), torch.randint(3, (30, 2)), {}),
        (
            nn.Linear(4, 4),
            torch.randint(4, (30,)),
            {"batch_loss": lambda model, batch: model(batch[0]).sum()},
        ),
    ],
    ids=["regression", "multi_label", "probability", "soft_labels", "tokens", "batch_loss"],
)
def test_other_tasks_have_only_norms(model, targets, options):
    columns = compute_columns(model, *split_data(torch.randn(30, 4), targets), **options)
    assert [columns[name] for name in CLASSIFIER_COLUMNS] == [None] * 3
    assert columns["parameter_norm"] > 0


def test_empty_validation_split_leaves_margin(cnn, images):
    columns = compute_columns(cnn, images, (images[0][:0], images[1][:0]), images)
    assert [name for name in CLASSIFIER_COLUMNS if columns[name] is not None] == ["margin"]


def test_diverged_model_has_no_values_and_atc_needs_unseen_domains(cnn, images):
    nn.init.constant_(cnn[-1].weight, torch.nan)
    columns = compute_columns(
        cnn, *split_data(*images), unseen_domains=(), build_initial_model=build_small_cnn
    )
    assert columns == dict.fromkeys(["confidence", "margin", "parameter_norm", "distance_from_init"])


def test_cache_key_covers_validation_data_test_data_and_domains():
    def get_key(valid="a", test="a", domains="a", unseen_domains=()):
        splits = {
            "valid": SimpleNamespace(digest=valid),
            "test": SimpleNamespace(digest=test, metadata_digest=domains),
        }
        return BaselinesMeasure().get_cache_key(splits, None, unseen_domains)

    for change in ({"valid": "b"}, {"test": "b"}, {"domains": "b"}, {"unseen_domains": ["far"]}):
        assert get_key(**change) != get_key()
