import pytest
import torch

from sharpscape.core.devices import resolve_device, use_float32_precision
from sharpscape.core.errors import InputError


def get_legacy_flags():
    backends = torch.backends
    return torch.get_float32_matmul_precision(), backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32


@pytest.mark.parametrize("matmul_precision", ["highest", "high", "medium"])
@pytest.mark.parametrize("tf32", [False, True])
def test_float32_precision_sets_and_restores_legacy_flags(matmul_precision, tf32):
    torch.set_float32_matmul_precision(matmul_precision)
    try:
        previous_flags = get_legacy_flags()
        with use_float32_precision(torch.device("cuda"), tf32):  # which needs no GPU
            assert get_legacy_flags() == ("high" if tf32 else "highest", tf32, tf32)
        assert get_legacy_flags() == previous_flags
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "cuda:x", "cpu:-1"])
def test_resolve_device_rejects_unavailable_device(device):
    with pytest.raises(InputError, match=f"device '{device}' is not available here; use .*cpu or auto"):
        resolve_device(device)
