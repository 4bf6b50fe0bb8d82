"""The callbacks in real trainings, and the memory for measuring an adapter. They download distilgpt2."""

import tempfile
from functools import partial
from pydoc_data.topics import topics

import lightning
import peft
import torch
import torch.nn.functional as F
import transformers
from torch.utils.data import DataLoader, TensorDataset, default_collate

import sharpscape
from benchmarks.workloads import load_cifar
from sharpscape.integrations import lightning as lightning_integration
from sharpscape.integrations import transformers as transformers_integration
from tests.reference import networks
from tests.reference.profiling import profile_call, run_in_new_process, time_call

_MODEL_NAME = "distilbert/distilgpt2"
_CIFAR_EPOCH_COUNT = 30
_LORA_STEP_COUNT = 1200


class CifarClassifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = networks.ResNet(1)

    def training_step(self, batch):
        return F.cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.9, weight_decay=5e-4)


def benchmark_callbacks(data_directory):
    """Each callback's share of a training, and the curve that it logged"""
    for name, run_training in (("CIFAR", partial(_train_on_cifar, data_directory)), ("LoRA", _fine_tune)):
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as directory:
            seconds, callback = run_training(directory)
        training_seconds = seconds - callback.seconds
        points = [
            f"{step:,}: {result.value:.3g} ({result.interval[0]:.3g} to {result.interval[1]:.3g})"
            for step, result in callback.results.items()
        ]
        yield {
            "run": name,
            "training": f"{training_seconds:.0f} s",
            "callback": f"{callback.seconds:.1f} s",
            "share": f"{callback.seconds / training_seconds:.1%}",
            "step: sharpness (interval)": "; ".join(points),
        }


def benchmark_adapter_memory(data_directory):
    """Peak memory beyond the imports, with the model's, each in a separate process"""
    for dtype in (torch.float32, torch.bfloat16):
        single, batched, measuring = (
            run_in_new_process(_profile_model, dtype, use_model)
            for use_model in (partial(_run_inference, 1), partial(_run_inference, 8), _measure_adapter)
        )
        yield {
            "base model": str(dtype).removeprefix("torch."),
            "inference, batches of 1": f"{single:.0f} MB",
            "batches of 8": f"{batched:.0f} MB",
            "sharpness": f"{measuring:.0f} MB",
            "ratios": f"{measuring / single:.2f}×, {measuring / batched:.2f}×",
        }


def _train_on_cifar(data_directory, output_directory):
    images, labels = load_cifar(data_directory)
    loader = DataLoader(TensorDataset(F.avg_pool2d(images, 2), labels), 128, shuffle=True)
    callback = lightning_integration.SharpnessCallback()
    trainer = lightning.Trainer(
        max_epochs=_CIFAR_EPOCH_COUNT,
        callbacks=[callback],
        default_root_dir=output_directory,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    return time_call(trainer.fit, CifarClassifier(), loader)[0], callback


def _fine_tune(output_directory):
    callback = transformers_integration.SharpnessCallback(trainable_only=True, planes=4, examples=16)
    arguments = transformers.TrainingArguments(
        output_directory,
        max_steps=_LORA_STEP_COUNT,
        per_device_train_batch_size=16,
        learning_rate=2e-3,
        save_strategy="no",
        disable_tqdm=True,
    )
    model = _load_lora_model(torch.float32)
    trainer = transformers.Trainer(model, arguments, train_dataset=_load_text(8), callbacks=[callback])
    trainer.remove_callback(transformers.PrinterCallback)
    return time_call(trainer.train)[0], callback


def _load_lora_model(dtype, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(_MODEL_NAME, dtype=dtype)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, fan_in_fan_out=True, **options)
    return peft.get_peft_model(model, config)


def _load_text(length):
    """Return Python's language reference as sequences of `length` tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(_MODEL_NAME)
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    token_ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    return [{"input_ids": row, "labels": row} for row in token_ids.unfold(0, length, length)]


def _profile_model(dtype, use_model):
    items = _load_text(64)
    return profile_call(lambda: use_model(_load_lora_model(dtype, init_lora_weights=False).eval(), items))[1]


@torch.no_grad()
def _run_inference(batch_size, model, items):
    model(**default_collate(items[:batch_size])).loss.item()


def _measure_adapter(model, items):
    sharpscape.sharpness(model, items, planes=2, examples=16, trainable_only=True, progress=False)
