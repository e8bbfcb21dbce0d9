"""`ptq export`, the layouts of GPTQ and AWQ, and what each format refuses."""

import json
import shlex
import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import save_file

import ptq
from ptq.cli import main
from ptq.export.exporter import MisfitError
from ptq.export.gptq_awq import Gptq, encode_gptq
from ptq.export.repacking import cast_scales, to_unsigned
from ptq.formats.scheme import ELEMENTS, Grid, Scheme
from ptq.sources.folder import FolderSource
from tests.export.runtimes import mlx_logits, ptq_logits
from tests.kernels.layers import random_layer
from tests.tiny import contents, gap, save_tiny, tensors_in, tiny_model


def fields_of(words, bits):
    """Of each row's little-endian bit stream, through Python's own integers."""
    streams = [int.from_bytes(row.tobytes(), "little") for row in words.contiguous().numpy()]
    return torch.tensor(
        [[row >> shift & 2**bits - 1 for shift in range(0, 32 * words.shape[1], bits)] for row in streams]
    )


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_the_gptq_layout_field_by_field(bits, tmp_path):
    element = ELEMENTS[f"int{bits}"]
    weight = random_layer(Scheme(Grid(element, "group", 32, False)), 64, 96, torch.float16, "cpu").weight
    weight.zeros.clamp_(min=element.lowest + 1)
    tensors = encode_gptq(to_unsigned(weight))
    groups = tensors["g_idx"].long()
    codes = fields_of(tensors["qweight"].T, bits) - (fields_of(tensors["qzeros"], bits) + 1)[groups].T
    assert torch.equal(codes * tensors["scales"].float()[groups].T, weight.dequantize())
    stored = {f"layer.{suffix}": tensor.contiguous() for suffix, tensor in tensors.items()}
    save_file(stored, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "gptq"}}))
    read_back = Gptq.open(FolderSource("stored", tmp_path)).read(["layer.weight"])
    assert torch.equal(read_back["layer.weight"], weight.dequantize())


@pytest.mark.parametrize("settings", [{}, {"symmetric": False, "group_size": 32}], ids=str)
def test_mlx_lm_reads_the_awq_layout(settings, checkpoint, export):
    source = checkpoint("qwen3", **settings)
    folder = export(source, "awq")
    expected = ptq_logits(ptq.load(source, device="cpu"))
    assert gap(mlx_logits(folder), expected) < 0.01
    assert gap(ptq_logits(ptq.load(folder, device="cpu")), expected) < 2e-3


@pytest.mark.parametrize("format", ["gptq", "awq", "mlx"])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_bfloat16_checkpoint_keeps_every_weight(family, format, checkpoint, export):
    source = checkpoint(family, {"dtype": torch.bfloat16}, ignore=["layers.0.self_attn"])
    before = contents(source)
    folder = export(source, format)
    assert contents(source) == before
    assert gap(*(ptq_logits(ptq.load(each, device="cpu")) for each in (folder, source))) < 1e-5
    assert export(source, format, "--overwrite") == folder
    with pytest.raises(ptq.PtqError, match="not empty"):
        export(source, format)


def test_solving_for_gptq_avoids_the_zero_point_that_wraps(tmp_path, quick, export):
    model = tiny_model()
    model.model.layers[0].mlp.up_proj.weight[:8].abs_()
    source = save_tiny(tmp_path / "in", model=model)
    settings = quick | {"bits": 2, "symmetric": False, "method": "gptq"}
    ptq.quantize(source, tmp_path / "free", **settings)
    with pytest.raises(ptq.PtqError, match=r"zero point of 0(.|\n)*--format gptq --bits 2 --asym"):
        export(tmp_path / "free", "gptq")
    assert not (tmp_path / "gptq").exists()
    plan = ptq.quantize(source, tmp_path / "out", format="gptq", dry_run=True, **settings)
    result = ptq.quantize(source, tmp_path / "out", format="gptq", **settings | {"validate": True})
    zeros = [fields_of(value, 2) for key, value in tensors_in(tmp_path / "out").items() if key.endswith("qzeros")]
    assert max(each.max() for each in zeros) < 3
    assert result["tensor_bytes"] == plan["tensor_bytes"]
    assert "only in 4 or 8 bits" in result["runtimes"]["vllm"]


def test_a_cast_of_scales_is_refused_only_where_it_harms():
    scales = torch.rand(9, 4) * 0.01 + 0.001
    scales[0] = 2.0**-60  # a row of zeros
    assert (cast_scales("layer", scales, torch.float16) > 0).all()
    for factor in (1e-4, 1e8):
        with pytest.raises(MisfitError, match="too large or too small"):
            cast_scales("layer", scales * factor, torch.float16)


@pytest.mark.parametrize(
    ("settings", "format", "reason"),
    [
        ({"method": "fp8"}, "gptq", "integer weights of 2, 3, 4 or 8 bits"),
        ({"bits": 3}, "awq", "integer weights of 4 bits"),
        ({"layers": {"mlp": {"bits": 8}}}, "gptq", "one scheme"),
        ({"embeddings": "int4"}, "awq", "--embeddings"),
        ({"group_size": 16}, "mlx", "groups of 32, 64 or 128"),
        ({"kv_cache": "fp8"}, "mlx", "--kv-cache"),
        pytest.param({"bits": 3}, "onnx", "2, 4 or 8 bits", marks=pytest.mark.slow),
        pytest.param({"granularity": "channel"}, "onnx", "groups of 16 to 256", marks=pytest.mark.slow),
        pytest.param({"ignore": ["o_proj"]}, "onnx", "every layer", marks=pytest.mark.slow),
        pytest.param({"method": "int8"}, "onnx-qdq", "static symmetric", marks=pytest.mark.slow),
        pytest.param({}, "onnx-qdq", "only positive scales", marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_refusal_gives_a_command_that_fits(settings, format, reason, checkpoint, export, tmp_path):
    source = checkpoint("llama", {"num_hidden_layers": 1}, **settings)
    with pytest.raises(ptq.PtqError, match=reason) as refusal:
        export(source, format)
    assert not (tmp_path / format).exists()
    program, *arguments = shlex.split(str(refusal.value).strip().splitlines()[-1])
    arguments[arguments.index("ORIGINAL")] = str(tmp_path / "in")  # whose folder the record withholds
    result = CliRunner().invoke(main, [*arguments, "--dry-run", "--json", "-o", str(tmp_path / "out")])
    assert (program, json.loads(result.stdout)["format"]) == ("ptq", format)
    if settings:
        with pytest.raises(ptq.PtqError, match=reason):
            ptq.quantize(tmp_path / "in", tmp_path / "out", format=format, dry_run=True, **settings)


@pytest.mark.parametrize(
    ("family", "format", "reason"),
    [("gpt2", "mlx", "cannot load gpt2"), ("phi", "onnx", "this is phi"), ("qwen3_moe", "onnx-qdq", "with experts")],
)
def test_an_architecture_is_refused_before_any_work(family, format, reason, tmp_path):
    with pytest.raises(ptq.PtqError, match=reason):
        ptq.quantize(save_tiny(tmp_path / "in", family), tmp_path / "out", format=format, dry_run=True)


def test_a_damaged_checkpoint_is_not_exported(checkpoint, export, tmp_path):
    source = checkpoint()
    shard = source / "model-00001-of-00003.safetensors"
    content = bytearray(shard.read_bytes())
    content[-1] ^= 1
    shard.write_bytes(content)
    with pytest.raises(ptq.PtqError, match="has changed since it was written"):
        export(source, "mlx")
    assert not (tmp_path / "mlx").exists()


def test_an_unfinished_run_in_the_output_folder_is_kept(checkpoint, export, tmp_path):
    shard = tmp_path / "mlx" / ".partial" / "model-00001-of-00003.safetensors"
    shard.parent.mkdir(parents=True)
    shard.write_bytes(b"solved")
    source = checkpoint()
    with pytest.raises(ptq.PtqError, match="unfinished run"):
        export(source, "mlx")
    assert shard.read_bytes() == b"solved"
    assert (export(source, "mlx", "--overwrite") / "config.json").exists()


def test_an_original_is_not_exported(llama, export):
    with pytest.raises(ptq.PtqError, match="no compressed-tensors checkpoint"):
        export(llama, "mlx")


def test_a_missing_package_is_named_before_any_work(llama, tmp_path, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("ptq.export.onnx")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ptq.PtqError, match="pip install onnxscript"):
        ptq.quantize(llama, tmp_path / "out", format="onnx-qdq")


@pytest.mark.slow
def test_other_formats_are_exported_without_the_gguf_package(llama, tmp_path):
    ptq.quantize(llama, tmp_path / "out", method="rtn", validate=False)
    without_gguf = "import sys; sys.modules['gguf'] = None; from ptq.cli import main; main()"
    command = [sys.executable, "-c", without_gguf, "export", tmp_path / "out", "-o", tmp_path / "exported"]
    refusal = subprocess.run([*command, "--format", "gguf"], capture_output=True, text=True)
    assert "pip install gguf" in refusal.stderr
    subprocess.run([*command, "--format", "gptq"], check=True)
