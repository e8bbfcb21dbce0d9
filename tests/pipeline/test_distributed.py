"""Two processes on gloo, over loopback."""

import json
import os
import socket
import subprocess
import sys

import pytest

import ptq

WORKER = """
import json, os, sys, torch.distributed, ptq, ptq.commands.quantize
torch.distributed.init_process_group("gloo")
for model, output, settings in json.loads(sys.argv[1]):
    print(json.dumps(ptq.quantize(model, output, **settings)))
"""
DYING = (
    "import os, ptq.cli, ptq.pipeline.block; ptq.pipeline.block.round_stage = lambda *_: os._exit(9); ptq.cli.main()"
)


@pytest.fixture
def start(request):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    processes = []

    def start_rank(*arguments):
        environment = os.environ | shared | {"RANK": str(len(processes)), "OMP_NUM_THREADS": "1"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [sys.executable, *map(str, arguments)]
        processes.append(subprocess.Popen(command, env=environment, cwd=request.config.rootpath, **pipes))
        return processes[-1]

    yield start_rank
    for process in processes:
        process.kill()
        process.communicate()


@pytest.mark.slow
def test_two_ranks_are_as_accurate_as_one(start, llama, moe, tmp_path, quick):
    cases = [(llama, {"symmetric": False}), (llama, {"method": "int8", "static": True}), (llama, {"method": "fp8"})]
    cases += [(moe, {"bits": 3}), (llama, {"format": "exl3", "bits": 3})]
    data = quick | {"samples": 48, "validate": True}
    jobs = [(str(model), str(tmp_path / str(index)), settings | data) for index, (model, settings) in enumerate(cases)]
    first, _ = (start("-c", WORKER, json.dumps(jobs)) for _ in range(2))
    output, errors = first.communicate(timeout=300)
    assert first.returncode == 0, errors
    for (model, folder, settings), shared in zip(jobs, map(json.loads, output.splitlines()), strict=True):
        alone = ptq.quantize(model, folder, overwrite=True, **settings)
        assert shared["validation"]["kl"] == pytest.approx(alone["validation"]["kl"], rel=0.15)
        assert shared["calibration_tokens"] == alone["calibration_tokens"]
        routed = 2 * (48 + 8) * 32  # with the copy text of three bits
        assert [sum(counts) for counts in shared["expert_tokens"].values()] == [routed] * len(alone["expert_tokens"])


@pytest.mark.slow
def test_a_rank_that_dies_ends_the_job_with_a_message(start, llama, text, tmp_path):
    flags = ["quantize", llama, "-o", tmp_path / "out", "--dataset", text, "--seq-len", 32, "--device", "cpu"]
    first, _ = start("-m", "ptq", *flags), start("-c", DYING, *flags)
    _, errors = first.communicate(timeout=300)
    assert first.returncode == 1
    assert "Another rank has stopped" in errors
    assert "Traceback" not in errors
    assert not (tmp_path / "out" / "config.json").exists()
