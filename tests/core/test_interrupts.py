import itertools
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch

from sharpscape.core.interrupts import preserve_interrupts
from sharpscape.storage.tensor_files import load_tensors, save_tensors


@pytest.mark.parametrize("call_index", range(4))
def test_load_tensors_raises_interrupt_received_inside_safetensors(tmp_path, monkeypatch, call_index):
    """torch indexes the storage from native code, and converts any exception there to a ValueError."""
    path = tmp_path / "model.safetensors"
    save_tensors(path, {name: torch.ones(3) for name in "abcd"}, {})
    get_item = torch.UntypedStorage.__getitem__
    call_indices = itertools.count()

    def interrupt_once(storage, index):
        if next(call_indices) == call_index:
            signal.raise_signal(signal.SIGINT)
        return get_item(storage, index)

    monkeypatch.setattr(torch.UntypedStorage, "__getitem__", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        load_tensors(path)


def test_preserve_interrupts_raises_discarded_interrupt_and_restores_handler():
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt), preserve_interrupts(), suppress(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    assert signal.getsignal(signal.SIGINT) is handler


def test_preserve_interrupts_passes_other_errors_in_any_thread():
    divide = preserve_interrupts()(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        divide()
    with ThreadPoolExecutor(1) as pool, pytest.raises(ZeroDivisionError):
        pool.submit(divide).result()
