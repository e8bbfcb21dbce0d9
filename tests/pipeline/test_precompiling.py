from unittest import mock

import pytest
import torch

import ptq
from ptq.methods.rounding import RoundingProblem, round_weights
from ptq.pipeline.job import solver_config
from ptq.pipeline.precompiling import sweep_variants
from ptq.planning.plan import make_plan
from ptq.sources.model_ref import ModelRef

SETTINGS = [{}, {"symmetric": False}, {"method": "gptq", "weights": "mxfp4"}, {"calibrator": "minmax"}]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_the_sweeps_that_are_compiled_ahead_are_those_that_are_launched(settings, llama, quick):
    plan = make_plan(ModelRef(llama), ptq.Recipe(**quick | settings), {})
    spec = solver_config(plan).spec_for(plan.layers.default_scheme)
    problem = RoundingProblem(torch.randn(1, 8, 128), [8], torch.eye(128)[None])
    with (
        mock.patch("ptq.methods.gptq.has_kernels", return_value=True),
        mock.patch("ptq.kernels.solver.launch") as launch,
    ):
        round_weights(problem, spec, plan.method.rounding)
    launched = {tuple(call.args[1].items()) for call in launch.call_args_list}
    assert launched == {tuple(variant.items()) for variant in sweep_variants(plan)}
