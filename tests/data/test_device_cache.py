import numpy as np
import pandas as pd
import pytest
import torch
from helpers import run_study_file, write_study
from hypothesis import given
from hypothesis import strategies as st
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, TensorDataset

import sharpscape
from sharpscape.data import device_cache
from sharpscape.data.device_cache import DeviceCachedExamples
from sharpscape.data.examples import TensorExamples
from sharpscape.data.sources import as_examples
from sharpscape.engine.runner import read_device_batches

META = torch.device("meta")  # a device other than the CPU that every machine has


class UploadRecorder(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.byte_counts = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is Tensor.to and args[0].is_cpu and not result.is_cpu:
            self.byte_counts.append(result.nbytes)
        return result


def create_examples():
    """Forty of fifty rows, some of them twice. A row has 400 + 8 bytes."""
    storage_indices = np.random.default_rng(0).integers(50, size=40)
    return TensorExamples([torch.randn(50, 100), torch.arange(50)], storage_indices)


def list_uploads(examples, indices):
    with UploadRecorder() as recorder:
        read_device_batches(examples, indices, 4, META, torch.float32)
    return recorder.byte_counts


def test_cache_uploads_each_example_once_and_then_only_indices():
    examples = DeviceCachedExamples(TensorExamples(create_examples().tensors), META)
    examples.allocate_device_cache()
    assert list_uploads(examples, np.arange(16)) == [16 * 8, 16 * 400, 16 * 8, 16 * 8]
    assert list_uploads(examples, np.arange(2, 18)) == [2 * 8, 2 * 400, 2 * 8, 16 * 8]
    assert list_uploads(examples, np.arange(16)) == [16 * 8]


def test_examples_are_streamed_when_cache_exceeds_spare_memory(monkeypatch):
    monkeypatch.setattr(device_cache, "get_spare_bytes", lambda *_: 1000)
    examples = DeviceCachedExamples(create_examples(), META)
    examples.allocate_device_cache()
    assert (
        list_uploads(examples, np.arange(8)) == list_uploads(examples, np.arange(8)) == [4 * 400, 4 * 8] * 2
    )
    assert not examples.release_device_cache()


def test_cache_returns_source_rows_for_any_sequence_of_reads(device):
    @given(st.lists(st.lists(st.integers(0, 39), min_size=1, max_size=12), min_size=1, max_size=5))
    def check_reads(reads):
        source = create_examples()
        examples = DeviceCachedExamples(source, device)
        examples.allocate_device_cache()
        for indices in map(np.array, reads):
            expected = source.read_batches(indices, 5)
            torch.testing.assert_close(examples.read_batches(indices, 5), expected, check_device=False)
        assert examples.compute_digest() == source.compute_digest()

    check_reads()


@pytest.mark.expects_fallback("device_cache")
def test_measure_releases_cache_when_smallest_batch_runs_out_of_memory(cnn, images, device, monkeypatch):
    expected = sharpscape.sharpness(cnn, images, planes=1, examples=16, batch_size=1)
    examples = DeviceCachedExamples(TensorExamples(images), device)
    monkeypatch.setattr("sharpscape.engine.probing.add_device_cache", lambda *_: examples)

    def fail_while_cached(*_):
        if examples._caches:
            raise torch.OutOfMemoryError("CUDA out of memory")

    cnn.register_forward_pre_hook(fail_while_cached)
    result = sharpscape.sharpness(cnn, images, planes=1, examples=16, batch_size=1)
    assert [fallback.kind for fallback in result.execution.fallbacks] == ["device_cache"]
    assert result.value == pytest.approx(expected.value, rel=1e-5)


def test_study_gives_same_results_with_cache(device, tmp_path, monkeypatch):
    study_file = write_study(tmp_path)
    tables = []
    for name, wrap_examples in (("streamed", lambda examples, _: examples), ("cached", DeviceCachedExamples)):
        for module in ("engine.probing", "training.context"):
            monkeypatch.setattr(f"sharpscape.{module}.add_device_cache", wrap_examples)
        run_study_file(study_file, out=name)
        tables.append(pd.read_csv(tmp_path / name / "results.csv")[["sharpness", "center_loss"]].to_numpy())
    np.testing.assert_allclose(*tables, rtol=1e-4, equal_nan=False)


def test_cache_keeps_batches_of_loader():
    loader = DataLoader(TensorDataset(torch.randn(6, 2), torch.arange(6)), batch_sampler=[[0, 5], [2, 3, 4]])
    source = as_examples(loader)
    examples = DeviceCachedExamples(source, META)
    assert source.loader_batches
    assert [name for name, value in vars(source).items() if vars(examples)[name] is not value] == ["tensors"]
