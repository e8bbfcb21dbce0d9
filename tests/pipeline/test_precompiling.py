from unittest import mock

import pytest

import ptq
from ptq.kernels import launch
from ptq.pipeline import precompiling


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"method": "gptq", "weights": "nvfp4"}, {"target_bits": 4.5}], ids=str)
def test_each_sweep_that_runs_was_compiled_ahead(settings, llama, tmp_path, quick):
    launch._cached_kernel.cache_clear()
    with (
        mock.patch.object(precompiling, "cached_kernel") as compiled,
        mock.patch.object(launch, "_load_function", wraps=launch._load_function) as loaded,
    ):
        ptq.quantize(llama, tmp_path, **quick | settings | {"device": "cuda"})
    launched = [dict(call.args[1]) for call in loaded.call_args_list if call.args[0] == "sweep"]
    assert launched
    assert all(constants in [call.args[1] for call in compiled.call_args_list] for constants in launched)
