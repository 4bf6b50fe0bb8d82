import subprocess
import sys
from pathlib import Path

import lightning
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import Accuracy

import sharpscape
from sharpscape.integrations.lightning import SharpnessCallback

OPTIONS = {"planes": 4, "examples": 16}
CLASS_WEIGHTS = torch.tensor([1.0, 2, 3, 4])


class Classifier(lightning.LightningModule):
    """It has no `forward`, and its training step has side effects."""

    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 4))
        self.accuracy = Accuracy("multiclass", num_classes=4)
        self.losses = []

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return 2 * batch[0], batch[1]

    def training_step(self, batch, batch_idx):
        logits = self.network(batch[0])
        loss = F.cross_entropy(logits, batch[1], CLASS_WEIGHTS.to(logits))
        self.accuracy(logits, batch[1])
        self.losses.append(loss.detach())
        self.log("loss", loss, on_epoch=True)
        return {"loss": loss}

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def generate_data():
    inputs = torch.randn(96, 8, generator=torch.Generator().manual_seed(0))
    return inputs, inputs[:, :4].argmax(1)


def fit_classifier(directory, callbacks, accelerator="cpu", model_class=Classifier, **options):
    torch.manual_seed(0)
    model = model_class()
    trainer = lightning.Trainer(
        accelerator=accelerator,
        max_epochs=2,
        callbacks=callbacks,
        logger=CSVLogger(directory, name="", version=""),
        **{"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False},
        **{"devices": 1} | options,
    )
    trainer.fit(model, DataLoader(TensorDataset(*generate_data()), 16, shuffle=True))
    return model


def get_training_state(model):
    return [model.state_dict(), model.losses, model.accuracy.metric_state, torch.get_rng_state()]


def compute_expected_sharpness(model, **options):
    inputs, targets = generate_data()
    criterion = nn.CrossEntropyLoss(CLASS_WEIGHTS)
    return sharpscape.sharpness(model.network, (2 * inputs, targets), loss=criterion, **OPTIONS, **options)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_callback_logs_sharpness_and_leaves_training_unchanged(tmp_path, device, precision):
    options = {"precision": precision, "accumulate_grad_batches": 2}
    expected_state = get_training_state(fit_classifier(tmp_path / "plain", [], device.type, **options))
    callback = SharpnessCallback(every_n_steps=3, hessian=True, **OPTIONS)
    model = fit_classifier(tmp_path / "logged", [callback], device.type, **options)
    torch.testing.assert_close(get_training_state(model), expected_state, rtol=0, atol=0)

    plain_log, log = (pd.read_csv(tmp_path / name / "metrics.csv") for name in ("plain", "logged"))
    assert log["loss_epoch"].dropna().tolist() == plain_log["loss_epoch"].dropna().tolist()
    rows = log.dropna(subset=["sharpness", "sharpness_low", "sharpness_high", "sharpness_top_eigenvalue"])
    assert rows["step"].tolist() == list(callback.results) == [3, 6]
    assert not callback.results[6].execution.fixed_batches
    assert rows["sharpness"].iloc[-1] == pytest.approx(compute_expected_sharpness(model).value, rel=1e-3)


def test_callback_measures_short_training_once_at_its_end(tmp_path, caplog):
    fit_classifier(tmp_path, [SharpnessCallback(**OPTIONS)])
    assert pd.read_csv(tmp_path / "metrics.csv").dropna(subset="sharpness")["step"].tolist() == [12]
    assert "too short" in caplog.text


def test_callback_uses_fixed_batches_when_step_adds_a_term(tmp_path):
    class PenalizedClassifier(Classifier):
        def training_step(self, batch):
            loss = F.cross_entropy(self.network(batch[0]), batch[1])
            loss += 100 + self.network(batch[0]).mean().square()
            return loss

    callback = SharpnessCallback(every_n_steps=12, **OPTIONS)
    fit_classifier(tmp_path, [callback], model_class=PenalizedClassifier)
    assert callback.results[12].execution.fixed_batches
    assert callback.results[12].center_loss > 100


def test_training_continues_when_measurement_fails(tmp_path, monkeypatch, caplog):
    def run_out_of_memory(monitor, model):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(sharpscape.SharpnessMonitor, "measure", run_out_of_memory)
    model = fit_classifier(tmp_path, [SharpnessCallback(every_n_steps=5)])
    assert len(model.losses) == 12
    assert "not measured at step 10: CUDA out of memory" in caplog.text


def test_callback_rejects_sharded_parameters_before_first_step(tmp_path):
    class ShardedClassifier(Classifier):
        def on_fit_start(self):
            self.network[0].weight.ds_id = 0  # as DeepSpeed marks a shard

        def training_step(self, batch):
            raise AssertionError

    with pytest.raises(sharpscape.InputError, match="is sharded"):
        fit_classifier(tmp_path, [SharpnessCallback()], model_class=ShardedClassifier)


def fit_on_each_rank(directory):
    """The entry point of the DDP test's two processes. Their clocks differ, and rank 0's decides."""
    records = {}
    for precision in ("32-true", "bf16-true"):
        options = {"devices": 2, "strategy": "ddp", "precision": precision}
        plain_state = fit_classifier(directory / "plain", [], **options).state_dict()
        callback = SharpnessCallback(
            time_fraction=1e6 if torch.distributed.get_rank() == 0 else 1e-6, hessian=True, **OPTIONS
        )
        model = fit_classifier(directory / precision, [callback], **options)
        records[precision] = (
            plain_state,
            model.state_dict(),
            {step: result.to_dict() for step, result in callback.results.items()},
        )
    torch.save(records, directory / f"rank{torch.distributed.get_rank()}.pt")


def test_ranks_share_planes_and_get_one_result(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    subprocess.run([sys.executable, "-P", __file__, tmp_path], check=True, timeout=240)
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    for precision, (_, state, results) in first.items():
        for plain_state, logged_state, rank_results in (first[precision], second[precision]):
            torch.testing.assert_close(logged_state, plain_state, rtol=0, atol=0)
            assert rank_results == results
        assert list(results) == [1, 2, 3, 4, 5, 6]
        model = Classifier()
        model.load_state_dict(state)
        expected = compute_expected_sharpness(model)
        assert results[6]["value"] == pytest.approx(expected.value, rel=1e-3)
        if precision == "32-true":  # otherwise each measurement also probes the model
            assert results[6]["evaluations"] < 1.3 * expected.evaluations


if __name__ == "__main__":
    fit_on_each_rank(Path(sys.argv[1]))
