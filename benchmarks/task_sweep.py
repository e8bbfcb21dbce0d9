"""As `sweep.py`, for every encoder and encoder-decoder of text, images or sound that transformers has.

    python benchmarks/task_sweep.py [TYPE ...] [--jobs N]

Each gets a classifier's head, or the one that writes text. One whose blocks have no Linears, such as a ResNet, is
refused in the plan too, and counted apart.
"""

import contextlib
import io
import logging
import math
import tempfile
import traceback
from pathlib import Path
from typing import Any
from unittest import mock

import soundfile
import torch
import transformers
from PIL import Image
from sweep import MAX_8_BIT_KL, NEARLY_ALL, Outcome, agree, check, quantized_share_of_blocks, run_sweep
from task_judge import kl_of, write_greedily
from tiny_models import VOCABULARY, random_model, save_with_tokenizer, tiny_settings
from torch import Tensor
from transformers.models.auto import modeling_auto

import ptq
from ptq.util.messages import first_line

EXAMPLES = 2  # that are scored
SAMPLES = 4
WORDS = 24
SOUND_SECONDS = 1
IMAGE_SIDE = 224  # if the config names none
TOLERANCE = 0.02  # of a KL
# The first of these that a type has is its head.
HEADS: dict[str, Any] = {
    "AutoModelForSpeechSeq2Seq": modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForImageClassification": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    "AutoModelForCTC": modeling_auto.MODEL_FOR_CTC_MAPPING_NAMES,
    "AutoModelForAudioClassification": modeling_auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES,
    "AutoModelForTokenClassification": modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    "AutoModelForSequenceClassification": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
}
# Sizes that decoders do not name.
SIZES = {
    **dict.fromkeys(("encoder_layers", "decoder_layers", "num_decoder_layers", "num_encoder_layers"), 2),
    **dict.fromkeys(("num_hidden_layers", "num_layers"), 2),
    **dict.fromkeys(("encoder_attention_heads", "num_encoder_attention_heads", "num_decoder_attention_heads"), 4),
    **dict.fromkeys(("encoder_ffn_dim", "dim", "hidden_dim", "d_inner", "pooler_hidden_size"), 128),
    **dict.fromkeys(("d_kv", "d_head"), 32),
    "max_source_positions": 50,
}
EXTRA_SETTINGS: dict[str, dict[str, Any]] = {
    "esm": {"vocab_size": VOCABULARY},
    "layoutlmv3": {"coordinate_size": 24, "shape_size": 16},
    "lilt": {"hidden_size": 384},
    "reformer": {"axial_pos_embds_dim": [64, 64], "axial_pos_shape": [16, 16]},
    "xmod": {"default_language": "en_XX"},
    "wav2vec2-bert": {"vocab_size": VOCABULARY},
    "wav2vec2-conformer": {"vocab_size": VOCABULARY},
}
MOST_TOKENS = 8  # that a decoder writes


def loader_of(model_type: str) -> Any:
    return getattr(transformers, next(name for name, types in HEADS.items() if model_type in types))


def all_types() -> list[str]:
    decoders = {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }
    decoders -= {*modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, *HEADS["AutoModelForSeq2SeqLM"], "whisper"}
    return sorted({name for types in HEADS.values() for name in types} - decoders)


def tiny_config(model_type: str) -> Any:
    default = transformers.AutoConfig.for_model(model_type)
    if depths := getattr(default, "depths", None):  # whose widths depend on one another
        return transformers.AutoConfig.for_model(model_type, depths=[min(2, depth) for depth in depths])
    sizes = {name: size for name, size in SIZES.items() if type(vars(default).get(name)) is int}
    lists = {name for name, value in vars(default).items() if isinstance(value, list) and "layer_types" in name}
    if lists:
        sizes.pop("num_hidden_layers", None)
    if default.is_encoder_decoder:
        sizes["decoder_start_token_id"] = 1
    sizes |= EXTRA_SETTINGS.get(model_type, {})
    return transformers.AutoConfig.for_model(model_type, **tiny_settings(model_type) | sizes)


def write_texts(model: Any, folder: Path, count: int) -> list[Any]:
    texts = [" ".join(f"w{token}" for token in row) for row in torch.randint(8, VOCABULARY, (count, WORDS)).tolist()]
    texts = [f"{text} w2" for text in texts]
    (folder / "texts.txt").write_text("\n".join(texts))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder.parent / "in")
    return [tokenizer(text, return_tensors="pt") for text in texts]


def write_images(model: Any, folder: Path, count: int) -> list[Any]:
    config = getattr(model.config, "vision_config", model.config)
    side = getattr(config, "image_size", IMAGE_SIDE)
    height, width = (side, side) if isinstance(side, int) else side
    processor = transformers.ViTImageProcessor(size={"height": height, "width": width})
    processor.save_pretrained(folder.parent / "in")
    images = [Image.fromarray(torch.randint(256, (16, 16, 3)).byte().numpy()) for _ in range(count)]
    for index, image in enumerate(images):
        image.save(folder / f"{index}.png")
    return [processor(image, return_tensors="pt") for image in images]


def write_sounds(model: Any, folder: Path, count: int) -> list[Any]:
    options = {"chunk_length": SOUND_SECONDS} if model.config.model_type == "whisper" else {}
    extractor_class: Any = transformers.FEATURE_EXTRACTOR_MAPPING[type(model.config)]
    extractor = extractor_class(**options)
    extractor.save_pretrained(folder.parent / "in")
    rate = extractor.sampling_rate
    sounds = list((torch.rand(count, SOUND_SECONDS * rate) - 0.5).numpy())
    for index, sound in enumerate(sounds):
        soundfile.write(folder / f"{index}.wav", sound, rate, "FLOAT")
    return [extractor(sound, sampling_rate=rate, return_tensors="pt") for sound in sounds]


WRITERS = {"input_ids": write_texts, "pixel_values": write_images}


def logits_of(model: Any, inputs: list[Any]) -> Tensor:
    return torch.cat([model(**each).logits.flatten(0, -2) for each in inputs]).float()


def stock_logits(loader: Any, folder: Path, inputs: list[Any]) -> Tensor:
    model, report = loader.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    check(not report["missing_keys"], f"it lacks {sorted(report['missing_keys'])[:1]}")
    return logits_of(model, inputs)


def build(model_type: str, folder: Path) -> tuple[list[Any], Tensor]:
    """The inputs that are scored, and the original's logits."""
    loader = loader_of(model_type)
    config = tiny_config(model_type)
    config.architectures = []  # a type with several such heads then takes its first
    model = random_model(loader, config)
    if "Seq2Seq" in loader.__name__ and not model.config.is_encoder_decoder:
        raise ValueError("it is a decoder with a tower")
    save_with_tokenizer(model, folder / "in")
    for split, count in (("train", SAMPLES), ("test", EXAMPLES)):
        (folder / split).mkdir()
        inputs = WRITERS.get(model.main_input_name, write_sounds)(model, folder / split, count)
    if "Seq2Seq" in loader.__name__:
        written = [write_greedily(model, each, MOST_TOKENS)[None] for each in inputs]
        inputs = [dict(each, decoder_input_ids=ids, use_cache=False) for each, ids in zip(inputs, written, strict=True)]
    original = stock_logits(loader, folder / "in", inputs)
    check(agree(original, logits_of(model, inputs)), "saving changes its logits")
    return inputs, original


def check_result(model_type: str, result: dict[str, Any], inputs: list[Any], original: Tensor) -> None:
    logits = logits_of(ptq.load(result["output"], device="cpu", dtype="float32"), inputs)
    found, expected = result["validation"]["kl"], kl_of(logits, original)
    check(math.isclose(found, expected, rel_tol=TOLERANCE, abs_tol=1e-6), f"the KL is {found}, not {expected}")
    try:
        failure = "" if agree(stock_logits(loader_of(model_type), result["output"], inputs), logits) else "other logits"
    except Exception as error:
        failure = first_line(error, 100)
    warning = result["runtimes"]["transformers"]
    check(warning or not failure, f"stock transformers fails, unannounced: {failure}")
    check(failure or not warning, f"stock transformers works, though: {warning}")


def check_ptq(model_type: str, folder: Path, inputs: list[Any], original: Tensor) -> Outcome:
    train, test = (next((folder / split).glob("*.txt"), folder / split) for split in ("train", "test"))
    common: dict[str, Any] = {"dataset": train, "eval_dataset": test, "samples": SAMPLES, "device": "cpu"}
    try:
        ptq.quantize(folder / "in", folder / "default", dry_run=True, **common)
    except ptq.PtqError as error:
        return Outcome("no Linears" if "no list of blocks with Linear" in str(error) else "refused", str(error))
    default = ptq.quantize(folder / "in", folder / "default", **common)
    check_result(model_type, default, inputs, original)
    awq = ptq.quantize(folder / "in", folder / "awq", method="awq", bits=8, **common)
    check_result(model_type, awq, inputs, original)
    check(awq["validation"]["kl"] < MAX_8_BIT_KL, f"in 8 bits the KL is {awq['validation']['kl']:.3f}")
    if (share := quantized_share_of_blocks(folder)) < NEARLY_ALL:
        check("stay" in str(default["notes"]), f"only {share:.0%} is quantized, unannounced")
        return Outcome("partly", f"{share:.0%} of the blocks' weights")
    return Outcome("right", "not for stock transformers" if default["runtimes"]["transformers"] else "")


@torch.no_grad()
def sweep_one(model_type: str, with_traceback: bool = False) -> Outcome:
    transformers.logging.set_verbosity(logging.CRITICAL)
    with (
        tempfile.TemporaryDirectory() as name,
        contextlib.redirect_stderr(io.StringIO()),
        mock.patch("ptq.tasks.sequence_to_sequence.MOST_TOKENS", MOST_TOKENS),  # a random decoder never stops
    ):
        try:
            inputs, original = build(model_type, Path(name))
        except Exception as error:
            return Outcome("not built", first_line(error, 100))
        try:
            return check_ptq(model_type, Path(name), inputs, original)
        except Exception as error:
            return Outcome("wrong", traceback.format_exc(-8) if with_traceback else f"{error!r}"[:300])


if __name__ == "__main__":
    run_sweep(sweep_one, all_types(), __doc__)
