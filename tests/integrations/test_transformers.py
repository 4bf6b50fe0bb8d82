from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import sharpscape
from sharpscape.integrations.transformers import SharpnessCallback
from tests.reference.published_models import add_lora, build_gpt2, generate_text_items

OPTIONS = {"planes": 3, "examples": 16, "trainable_only": True}


class RecordingLogger(transformers.TrainerCallback):
    """It precedes the sharpness callback, as the integrations of `report_to` do."""

    def __init__(self):
        self.entries = []

    def on_log(self, args, state, control, logs, **kwargs):
        self.entries.append(logs | {"step": state.global_step})

    def get_values(self, name):
        return {entry["step"]: entry[name] for entry in self.entries if name in entry}


def fine_tune(directory, callbacks, trainer_class=transformers.Trainer, **options):
    torch.manual_seed(0)
    model = add_lora(build_gpt2(), is_trained=False, task_type="CAUSAL_LM")
    items = generate_text_items(48)
    arguments = transformers.TrainingArguments(
        directory,
        **{"max_steps": 6, "learning_rate": 0.05, "logging_steps": 3, "gradient_accumulation_steps": 2},
        **{"save_strategy": "no", "disable_tqdm": True, "report_to": [], "use_cpu": True} | options,
    )
    logger = RecordingLogger()
    trainer_class(model, arguments, train_dataset=items, callbacks=[logger, *callbacks]).train()
    return model, items, logger


@pytest.mark.parametrize("options", [{}, {"bf16": True}, {"gradient_checkpointing": True}])
def test_callback_logs_sharpness_and_leaves_training_unchanged(tmp_path, device, options):
    options = options | {"use_cpu": device.type == "cpu"}
    plain_model, _, plain_logger = fine_tune(tmp_path, [], **options)
    model, items, logger = fine_tune(tmp_path, [SharpnessCallback(every_n_steps=3, **OPTIONS)], **options)
    torch.testing.assert_close(model.state_dict(), plain_model.state_dict(), rtol=0, atol=0)
    assert logger.get_values("loss") == plain_logger.get_values("loss")
    assert list(logger.get_values("sharpness_high")) == list(logger.get_values("loss")) == [3, 6]
    expected = sharpscape.sharpness(model, items, **OPTIONS)
    assert logger.get_values("sharpness")[6] == pytest.approx(expected.value, rel=1e-3)


class SmoothingTrainer(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        logits = model(**inputs).logits
        self.log({"calls": 1})
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), label_smoothing=0.3)


@pytest.mark.parametrize("options", [{"trainer_class": SmoothingTrainer}, {"label_smoothing_factor": 0.3}])
def test_callback_uses_loss_of_trainer(tmp_path, options):
    callback = SharpnessCallback(**OPTIONS)
    model, items, logger = fine_tune(tmp_path, [callback], **options)
    expected = sharpscape.sharpness(model, items, loss=nn.CrossEntropyLoss(label_smoothing=0.3), **OPTIONS)
    assert callback.results[6].center_loss == pytest.approx(expected.center_loss, rel=1e-5)
    assert sum("calls" in entry for entry in logger.entries) <= 12
    assert logger.get_values("sharpness") == {6: pytest.approx(expected.value, rel=1e-3)}


def test_callback_counts_labels_for_loss_function_that_divides_by_them(tmp_path):
    def compute_loss(output, labels, num_items_in_batch):
        return F.cross_entropy(output.logits.mT, labels, reduction="sum") / num_items_in_batch

    callback = SharpnessCallback(batch_size=8, **OPTIONS | {"examples": 48})
    model, items, _ = fine_tune(
        tmp_path, [callback], partial(transformers.Trainer, compute_loss_func=compute_loss)
    )
    labels = torch.stack([item["labels"] for item in items])
    expected = F.cross_entropy(model.eval()(labels).logits.mT, labels).item()
    assert callback.results[6].center_loss == pytest.approx(expected, rel=1e-5)


class LazyMaskingCollator:
    """Creates its generator on first use, as `DataCollatorForLanguageModeling(seed=...)` does."""

    generator = None

    def __call__(self, items):
        self.generator = self.generator or torch.Generator().manual_seed(3)
        batch = transformers.default_data_collator(items)
        batch["labels"][torch.rand(batch["labels"].shape, generator=self.generator) < 0.3] = -100
        return batch


def test_callback_does_not_advance_generator_of_collator(tmp_path):
    plain_model, model = (
        fine_tune(tmp_path, callbacks, partial(transformers.Trainer, data_collator=LazyMaskingCollator()))[0]
        for callbacks in ([], [SharpnessCallback(every_n_steps=3, **OPTIONS)])
    )
    torch.testing.assert_close(model.state_dict(), plain_model.state_dict(), rtol=0, atol=0)


def test_final_measurement_precedes_loading_of_best_checkpoint(tmp_path):
    class Stopper(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, **kwargs):
            kwargs["metrics"]["eval_step"] = state.global_step  # so that the first checkpoint is the best
            control.should_training_stop = state.global_step == 4

    trainer_class = partial(transformers.Trainer, eval_dataset=generate_text_items(8))
    options = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "step", "greater_is_better": False}
    callbacks = [
        SharpnessCallback(**OPTIONS),
        SharpnessCallback(every_n_steps=2, prefix="scheduled", **OPTIONS),
    ]
    fine_tune(tmp_path, [Stopper(), *callbacks], trainer_class, **options)
    assert callbacks[0].results[4].value == pytest.approx(callbacks[1].results[4].value)


def test_callback_rejects_invalid_option_at_once():
    with pytest.raises(sharpscape.InputError, match="planes"):
        SharpnessCallback(planes=0)
