import pytest
import torch
from helpers import build_mlp, generate_clusters
from torch import nn

import sharpscape


def test_train_selects_epoch_by_balanced_accuracy():
    labels = (torch.arange(400) < 40).long()
    inputs = torch.randn(400, 1) + labels[:, None]
    data = inputs, labels

    def train_classifier(choose_by):
        """Return the selected epoch, and the balanced accuracy of the resulting model."""
        model = nn.Linear(1, 2)
        model.load_state_dict({"weight": torch.tensor([[0.0], [1]]), "bias": torch.tensor([0.5, 0])})
        run = sharpscape.train(model, data, data, epochs=12, learning_rate=0.01, choose_by=choose_by)
        is_correct = (model(inputs).argmax(1) == labels).double()
        return run.history[run.best_epoch - 1], (is_correct[:40].mean() + is_correct[40:].mean()).item() / 2

    plain_epoch, plain_score = train_classifier("accuracy")
    balanced_epoch, balanced_score = train_classifier("balanced_accuracy")
    assert balanced_epoch.valid_balanced_accuracy == pytest.approx(balanced_score)
    assert balanced_score > plain_score + 0.05
    assert balanced_epoch.valid_accuracy < plain_epoch.valid_accuracy


def test_train_keeps_last_epoch_of_overfitting_run():
    train_data, valid_data = generate_clusters(30, 200)
    model = build_mlp()
    run = sharpscape.train(model, train_data, valid_data, epochs=25, learning_rate=0.05, choose_by="last")
    valid_losses = [epoch.valid_loss for epoch in run.history]
    assert run.best_epoch == 25
    assert valid_losses[-1] > 1.5 * min(valid_losses)
    assert nn.functional.cross_entropy(model(valid_data[0]), valid_data[1]).item() == pytest.approx(
        valid_losses[-1], rel=1e-5
    )


def test_train_keeps_last_finite_epoch_of_diverged_run():
    data = torch.randn(20, 3), torch.randn(20, 1)
    run = sharpscape.train(
        nn.Linear(3, 1), data, data, optimizer="sgd", learning_rate=1e3, loss=nn.MSELoss(), choose_by="last"
    )
    assert (run.status, run.best_epoch) == ("diverged", len(run.history) - 1)
