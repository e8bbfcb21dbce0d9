"""Tiny random models of each task, and small datasets for them."""

import json
import random

import soundfile
import torch
import transformers
from PIL import Image
from tiny_models import random_model

from tests.tiny import BASE, WORDS, tiny_tokenizer

SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
IMAGE_SIDE = 32
TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}> {% if message.content is string %}{{ message.content }} "
    "{% else %}{% for part in message.content %}{{ part.text if part.type == 'text' else '<image>' }} {% endfor %}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)


def _saved(folder, loader, config, *preprocessors):
    random_model(getattr(transformers, loader), config).save_pretrained(folder)
    for each in preprocessors:
        each.save_pretrained(folder)
    return folder


def _tokenizer():
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = tokenizer.mask_token = "<unk>"
    return tokenizer


def save_bert(folder, loader="AutoModel", **settings):
    return _saved(folder, loader, transformers.BertConfig(**BASE | SMALL | settings), _tokenizer())


def save_embedder(folder, pooling="mean", with_dense=False):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

    modules = [Transformer(str(save_bert(folder / "bare"))), Pooling(SMALL["hidden_size"], pooling)]
    modules += [Dense(SMALL["hidden_size"], 16)] * with_dense
    SentenceTransformer(modules=modules).save(str(folder / "embedder"), create_model_card=False)
    return folder / "embedder"


def save_vit(folder):
    config = transformers.ViTConfig(**SMALL, image_size=IMAGE_SIDE, patch_size=8, num_labels=7)
    processor = transformers.ViTImageProcessor(size={"height": IMAGE_SIDE, "width": IMAGE_SIDE})
    return _saved(folder, "AutoModelForImageClassification", config, processor)


def save_t5(folder):
    sizes = {"d_model": 64, "d_ff": 64, "d_kv": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, vocab_size=256, decoder_start_token_id=0, eos_token_id=2)
    return _saved(folder, "AutoModelForSeq2SeqLM", config, _tokenizer())


def save_whisper(folder):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    settings = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()}
    settings |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = transformers.WhisperConfig(
        **settings, d_model=64, vocab_size=256, max_source_positions=50, begin_suppress_tokens=None
    )
    extractor = transformers.WhisperFeatureExtractor(chunk_length=1)
    return _saved(folder, "AutoModelForSpeechSeq2Seq", config, extractor, _tokenizer())


def save_llava(folder):
    tokenizer = _tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    tokenizer.chat_template = TEMPLATE
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**BASE | SMALL | {"vocab_size": len(tokenizer)}),
        vision_config=transformers.CLIPVisionConfig(**SMALL, image_size=IMAGE_SIDE, patch_size=16),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        vision_feature_layer=-1,
    )
    images = transformers.CLIPImageProcessor(size={"shortest_edge": IMAGE_SIDE}, crop_size=IMAGE_SIDE)
    processor = transformers.LlavaProcessor(
        images, tokenizer, 16, "default", chat_template=TEMPLATE, num_additional_image_tokens=1
    )
    return _saved(folder, "AutoModelForImageTextToText", config, processor)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_split(folder, seed, count):
    """Texts have few lengths, since each length is a batch."""
    generator = random.Random(seed)
    torch.manual_seed(seed)

    def text():
        return " ".join(generator.choices(WORDS[:60], k=generator.choice((6, 9))))

    for name in ("images", "sounds"):
        (folder / name).mkdir(parents=True)
    (folder / "passages.txt").write_text("".join(f"{text()}\n" for _ in range(6 * count)))
    (folder / "prompts.txt").write_text("".join(f"{text()}\n" for _ in range(count // 2)))
    write_rows(
        folder / "queries.jsonl", [{"query": text(), "passages": [text() for _ in range(4)]} for _ in range(count)]
    )
    chats = []
    for index in range(count):
        Image.fromarray(torch.randint(256, (20, 24, 3)).byte().numpy()).save(folder / "images" / f"{index}.png")
        parts = [{"type": "image", "image": f"images/{index}.png"}, {"type": "text", "text": text()}]
        reply = {"role": "assistant", "content": [{"type": "text", "text": text()}]}
        chats.append({"messages": [{"role": "user", "content": parts}, reply]})
    write_rows(folder / "chats.jsonl", chats)
    for index in range(count // 2):
        soundfile.write(folder / "sounds" / f"{index}.wav", (torch.rand(11025) - 0.5).numpy(), 22050)
