import pytest
import torch

from ptq.util.devices import copy_into, copy_to

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(), (0, 4), (7,), (33, 65)])
def test_a_copy_in_pieces_is_whole(shape, device, monkeypatch):
    monkeypatch.setattr("ptq.util.devices.PINNED_BYTES_AT_ONCE", 64)
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    for dtype in (torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.int8):
        stored = values.to(dtype)
        copy = copy_to(stored, torch.device(device))
        assert (copy.device.type, copy.dtype) == (device, dtype)
        assert torch.equal(copy.cpu().float(), stored.float())


@pytest.mark.parametrize("device", DEVICES)
def test_a_copy_converts_a_transposed_tensor(device, monkeypatch):
    monkeypatch.setattr("ptq.util.devices.PINNED_BYTES_AT_ONCE", 64)
    values = torch.randn(33, 65, generator=torch.Generator().manual_seed(0)).T
    target = torch.empty(65, 33, dtype=torch.bfloat16, device=device)
    assert torch.equal(copy_into(target, values).cpu(), values.bfloat16())
