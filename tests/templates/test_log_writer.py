"""Logs built turn by turn, against each family of template rendering the same messages at once."""

import random

import jinja2
import pytest
from tokenizers import AddedToken

from kvactors.history.transcript import Transcript
from kvactors.templates.log_writer import LogWriter
from kvactors.templates.split_rendering import SplitRendering
from kvactors.tokenizer.tokenizer import Tokenizer
from tests.core.test_stream_text import sentencepiece
from tests.tiny import CHATML, tiny_tokenizer

EACH = "{% for m in messages %}"
FAMILIES = {
    "chatml": (CHATML, "<|im_end|>"),
    "default system prompt": (
        "{% if messages[0].role != 'system' %}<|im_start|>system\nHelp.<|im_end|>\n{% endif %}" + CHATML,
        "<|im_end|>",
    ),
    "headers and trimming": (
        "<s>" + EACH + "<h>{{ m.role }}</h>\n\n{{ m.content | trim }}</s>{% endfor %}"
        "{% if add_generation_prompt %}<h>assistant</h>\n\n{% endif %}",
        "</s>",
    ),
    "plain role names": (
        EACH + "[{{ m.role }}]\n{{ m.content }}</s>\n{% endfor %}"
        "{% if add_generation_prompt %}[assistant]\n{% endif %}",
        "</s>",
    ),
    "markers that swallow space, and a closing token": (
        EACH + "<h>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
        "{% if add_generation_prompt %}<h>assistant\n{% else %}</s>{% endif %}",
        "<end>",
    ),
    "system prompt in the last user turn": (
        "<s>" + EACH + "{% if m.role == 'user' %}<h>"
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
        "{{ m.content }}</h>{% elif m.role == 'assistant' %}{{ m.content }}</s>{% endif %}{% endfor %}",
        "</s>",
    ),
    "an empty think block on the last reply": (
        EACH + "<h>{{ m.role }}\n{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}"
        "{{ m.content }}</s>\n{% endfor %}"
        "{% if add_generation_prompt %}<h>assistant\n<think></think>{% endif %}",
        "</s>",
    ),
}
WORDS = ["the cat", "hat", "user", "é🙂", "a\nb"]


@pytest.mark.parametrize(
    "backend", [tiny_tokenizer, lambda: sentencepiece().backend], ids=["bytes", "pieces"]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_turn_by_turn_gives_the_ids_of_the_whole(family, backend):
    (source, end), backend = FAMILIES[family], backend()
    markers = ["<|im_start|>", "<|im_end|>", "<s>", "</s>", "<h>", "</h>"]
    backend.add_special_tokens([*markers, AddedToken("<end>", rstrip=True, special=True)])
    tokenizer = Tokenizer(backend, {"chat_template": source})
    writer, whole = (
        LogWriter(source, tokenizer),
        jinja2.Template(source, trim_blocks=True, lstrip_blocks=True),
    )
    generator = random.Random(0)

    def say(log, role, *, reply=False):
        return writer.add(log, [{"role": role, "content": generator.choice(WORDS)}], reply=reply)

    for _ in range(30):
        log = say(Transcript(), "system") if generator.random() < 0.5 else Transcript()
        for _ in range(4):
            if generator.random() < 0.3:
                log = say(say(log, "user"), "assistant")
            log = say(log, "user", reply=True)
            expected = whole.render(messages=log.messages()[:-1], add_generation_prompt=True)
            assert list(log.tokens) == tokenizer.encode(expected), (tokenizer.decode(log.tokens), expected)
            ended = generator.random() < 0.5
            log = log.extended(
                tokenizer.spell(b"42") + [tokenizer.controls[end]] * ended, tokenizer, ended=ended
            )
            if generator.random() < 0.3:
                log = log.before(generator.choice(log.turns()))


NUMBERED = EACH + "<h>{{ loop.index }} {{ m.role }}\n{{ m.content }}</s>{% endfor %}"


@pytest.mark.parametrize("source", [*(source for source, _ in FAMILIES.values()), NUMBERED])
def test_a_long_log_gives_the_ids_of_the_whole_and_is_rendered_whole_only_if_need_be(source, monkeypatch):
    backend = tiny_tokenizer()
    backend.add_special_tokens(["<s>", "</s>", "<h>", "</h>", AddedToken("<end>", rstrip=True, special=True)])
    tokenizer = Tokenizer(backend, {"chat_template": source})
    writer, sizes = LogWriter(source, tokenizer), []
    whole = jinja2.Template(source, trim_blocks=True, lstrip_blocks=True)
    monkeypatch.setattr(
        "kvactors.templates.log_writer.SplitRendering",
        lambda *a, **k: sizes.append(len(a[1])) or SplitRendering(*a, **k),
    )
    past = [{"role": ("user", "assistant")[i % 2], "content": WORDS[i % 5]} for i in range(100)]
    log = writer.add(Transcript(), past, reply=False)
    for message in past[:4]:
        log = writer.add(log, [message], reply=False)
    log = writer.add(log, past[:1], reply=True)
    expected = whole.render(messages=[*past, *past[:4], past[0]], add_generation_prompt=True)
    assert list(log.tokens) == tokenizer.encode(expected)
    assert (sizes[-1] > 100) == (source is NUMBERED or "<think>" in source)
