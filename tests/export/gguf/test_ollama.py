"""Real Ollama gives the model the prompt that its chat template makes."""

import json
import os
import socket
import subprocess
import time
from urllib.error import HTTPError, URLError
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from transformers import AutoTokenizer

import ptq
from tests.export.gguf.models import save_model

pytestmark = [pytest.mark.ollama, pytest.mark.slow]
TURN = "<|turn|>{{ turn.role }}\n{{ turn.content }}</s>\n"
EACH_TURN = "{% for turn in messages %}" + TURN + "{% endfor %}"
ANSWER = "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
TEMPLATES = {
    "default-system": "{% if messages[0].role != 'system' %}<|turn|>system\nBe brief.</s>\n{% endif %}"
    + EACH_TURN
    + ANSWER,
    "go-signs": '{{ bos_token }}{% for turn in messages %}{{ \'{{ """ \\\\ é \' }}[{{ turn.role }}] {{ turn.content }}'
    "{% endfor %}`A`:",
    "no-system": "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + EACH_TURN + ANSWER,
}
CHAT = [
    {"role": "system", "content": "Answer in French."},
    {"role": "user", "content": "Is it {{ open }}?"},
    {"role": "assistant", "content": "Until 10:45."},
    {"role": "user", "content": "And tomorrow?"},
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The environment that leads to a server of the test's own."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{free.getsockname()[1]}"
    home = str(tmp_path_factory.mktemp("ollama"))
    environment = os.environ | {"OLLAMA_HOST": host, "HOME": home, "OLLAMA_MODELS": home, "OLLAMA_NO_CLOUD": "1"}
    with subprocess.Popen(["ollama", "serve"], env=environment, stderr=subprocess.DEVNULL) as process:
        try:
            for _ in range(300):
                try:
                    ask(environment, "version")
                    break
                except URLError:
                    time.sleep(0.1)
            yield environment
        finally:
            process.terminate()


def ask(server, path, **body):
    request = Request(f"http://{server['OLLAMA_HOST']}/api/{path}", json.dumps(body).encode() if body else None)
    with build_opener(ProxyHandler({})).open(request, timeout=120) as response:
        return json.load(response)


def save_with_template(folder, template):
    save_model(folder, num_hidden_layers=1)
    (folder / "chat_template.jinja").write_text(template, "utf-8")
    return folder


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_prompt_is_the_templates(name, server, tmp_path):
    source = save_with_template(tmp_path / "in", TEMPLATES[name])
    ptq.quantize(source, tmp_path / "out", weights="q8_0", method="rtn", validate=False)
    subprocess.run(["ollama", "create", name, "-f", tmp_path / "out" / "Modelfile"], env=server, check=True)
    tokenizer = AutoTokenizer.from_pretrained(source)
    request = {"model": name, "stream": False, "options": {"num_predict": 1}}
    for chat in (CHAT[1:2], CHAT[1:], CHAT[:2], CHAT):
        if name == "no-system" and chat[0] == CHAT[0]:
            with pytest.raises(HTTPError):
                ask(server, "chat", messages=chat, **request)
            continue
        expected = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True).removeprefix("<s>")
        rendered = ask(server, "chat", messages=chat, _debug_render_only=True, **request)
        assert rendered["_debug_info"]["rendered_template"] == expected
        assert ask(server, "chat", messages=chat, **request)["prompt_eval_count"] == len(tokenizer(expected).input_ids)


def test_a_template_that_cannot_be_recovered_gets_no_modelfile(tmp_path):
    source = save_with_template(tmp_path / "in", "{% for turn in messages %}{{ loop.index }}. " + TURN + "{% endfor %}")
    result = ptq.quantize(source, tmp_path / "out", weights="q8_0", method="rtn", validate=False)
    assert "no Modelfile" in result["runtimes"]["ollama"]
    assert not (tmp_path / "out" / "Modelfile").exists()
