"""A tiny random model that wears a given chat template, with a token for each marker in it."""

import json
import re
from pathlib import Path

from tokenizers import AddedToken

import kvactors as kv
from tests.tiny import tiny_tokenizer, write_tiny_model

OWN = Path(__file__).with_name("own")
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": f"The {name} at a port.",
            "parameters": {
                "type": "object",
                "properties": {"port": {"type": "string", "description": "Its name."}},
                "required": ["port"],
            },
        },
    }
    for name in ("tide", "wind")
]

_SPECIAL = re.compile(r"""<\|[\w/"]+\|?>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}]""")
_ORDINARY = re.compile(r"</?(?:think|tool_call|tool_response)>|<\uff5c[^<>]+\uff5c>")
"""Markers that real tokenizers add without calling them special."""
_ENDS = (
    ("<|return|>", "<|call|>"),
    ("<|observation|>", "<|user|>"),
    ("<turn|>", "<|tool_response>"),
    ("<|eot_id|>", "<|eom_id|>"),
    ("<\uff5cend\u2581of\u2581sentence\uff5c>", "<unused>"),
    ("<|END_OF_TURN_TOKEN|>", "<unused>"),
    ("<|end_of_text|>", "<unused>"),
)
"""A model whose template has the first of a pair stops at both."""


def write_weights(folder):
    """For every template: the first two ids after the tiny vocabulary end a reply."""
    size = tiny_tokenizer().get_vocab_size()
    return write_tiny_model(folder, vocab_size=size + 64, eos_token_id=[size, size + 1], num_hidden_layers=1)


def write_tokenizer(folder, template):
    """`template` is a source, or what else tokenizer_config.json takes."""
    source, tokenizer = str(template), tiny_tokenizer()
    ends = next((pair for pair in _ENDS if pair[0] in source), ("</s>", "<unused>"))
    tokenizer.add_special_tokens([*ends, "<s>", *sorted(set(_SPECIAL.findall(source)))])
    ordinary = sorted(set(_ORDINARY.findall(source)) - set(ends))
    tokenizer.add_tokens([AddedToken(marker, special=False, normalized=False) for marker in ordinary])
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": ends[0], "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config), encoding="utf-8")
    return folder


def start(weights, tokenizer, **settings):
    return kv.start(weights, tokenizer=tokenizer, devices=["CPU"], kv_budget="32MiB", threads=1, **settings)


def say(chat, prompt, text, **options):
    """Makes the model write `text`. Returns its first token's reply, which tells what was cached."""
    first, *middle, last = chat.encode(text)
    reply = chat.generate(prompt, max_tokens=1, logit_bias={first: 1e6}, **options)
    chat.feed(middle, logits=None)
    chat.generate(max_tokens=1, logit_bias={last: 1e6}, **options)
    return reply


def log(chat):
    return chat.decode(chat.tokens)


def call(name="tide", call_id="abc123XYZ", **arguments):
    function = {"name": name, "arguments": arguments or {"port": "Cork"}}
    return {"id": call_id, "type": "function", "function": function}


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def assistant(content="", **fields):
    return {"role": "assistant", "content": content, **fields}


def result(content, call_id="abc123XYZ"):
    return {"role": "tool", "content": content, "tool_call_id": call_id}
