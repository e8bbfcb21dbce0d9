"""--max-memory: the work is cut to fit, and where activations wait changes nothing."""

import math
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ptq
from ptq.model.activation_store import ActivationStore
from ptq.planning.memory import OVERHEAD, MemoryPlan
from tests.tiny import contents, save_tiny


class LiveBytes(TorchDispatchMode):
    """Counts the storage of every tensor that an op returns, for as long as it lives."""

    def __init__(self):
        super().__init__()
        self.sizes, self.now, self.peak = {}, 0, 0

    def forget(self, key):
        self.now -= self.sizes.pop(key)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not op.is_view:
            for storage in (x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x) and not x.is_meta):
                if id(storage) not in self.sizes:
                    self.sizes[id(storage)] = storage.nbytes()
                    self.now += storage.nbytes()
                    weakref.finalize(storage, self.forget, id(storage))
            self.peak = max(self.peak, self.now)
        return result


@pytest.mark.parametrize(("family", "method"), [("llama", "gptq"), ("qwen3_moe", "awq")])
@pytest.mark.slow
def test_tensors_stay_within_the_limit(family, method, tmp_path, quick):
    source, room = save_tiny(tmp_path / "in", family, intermediate_size=384), 10 * 2**20
    settings = quick | {"method": method, "samples": 200, "seq_len": 32}
    with LiveBytes() as free:
        ptq.quantize(source, tmp_path / "free", **settings)
    with LiveBytes() as limited:
        ptq.quantize(source, tmp_path / "limited", max_memory=OVERHEAD["cpu"] + room, **settings)
    assert limited.peak < room < free.peak


def test_too_small_a_limit_is_refused_with_one_that_would_do(llama, tmp_path, quick):
    with pytest.raises(ptq.PtqError, match=r"at least [\d.]+ GiB") as caught:
        ptq.quantize(llama, tmp_path, max_memory="100MB", **quick)
    enough = str(caught.value).split("at least ")[1].split(". ")[0]
    assert ptq.quantize(llama, tmp_path, max_memory=enough, dry_run=True, **quick)["layers"] == 14


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_spilling_changes_no_byte(device, tmp_path, quick, monkeypatch):
    source = save_tiny(tmp_path / "in", "gemma4_text", dtype=torch.bfloat16)
    for name, rooms in {"device": (math.inf, 0), "host": (0, math.inf), "disk": (0, 0)}.items():
        monkeypatch.setattr(MemoryPlan, "store_capacity", lambda *_, rooms=rooms: rooms)
        ptq.quantize(source, tmp_path / name, method="gptq", **quick | {"device": device})
    assert contents(tmp_path / "device") == contents(tmp_path / "host") == contents(tmp_path / "disk")


def test_the_store_fills_in_order_and_frees_what_is_dropped(tmp_path):
    store, values = ActivationStore(400, 400, tmp_path), [(torch.randn(10, 10).T, {"a": None}) for _ in range(3)]
    kept = [store.keep(value, torch.device("cpu")) for value in values]
    torch.testing.assert_close([fetch() for fetch in kept], values, rtol=0, atol=0)
    assert (store.free["device"], store.free["host"], len(list(tmp_path.iterdir()))) == (0, 0, 1)
    kept.clear()
    assert (store.free["device"], store.free["host"], len(list(tmp_path.iterdir()))) == (400, 400, 0)
