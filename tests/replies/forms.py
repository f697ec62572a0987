"""Small chat templates, one for each form of reply, and tiny models that wear them."""

import json
from typing import NamedTuple

from tokenizers import AddedToken

from kvactors.parsers.reply_format import ReplyFormat
from kvactors.tokenizer.tokenizer import Tokenizer
from tests.tiny import tiny_tokenizer, write_tiny_model

TIDE = {
    "name": "tide",
    "parameters": {
        "type": "object",
        "properties": {"port": {"type": "string", "maxLength": 12}, "days": {"type": "integer"}},
        "required": ["port"],
    },
}
TOOLS = [{"type": "function", "function": each} for each in (TIDE, {"name": "tides", "parameters": {}})]
CALLS = [("tide", {"port": "Hull", "days": 2}), ("tides", {})]


_NAMES = "{{ tools | map(attribute='function.name') | join(' ') }}"


def chat_template(assistant, opening="", start="<|im_start|>"):
    """ChatML, with `assistant` as the body of a reply `m`."""
    return (
        "{% if tools %}START{{ 'tools\\n' }}" + _NAMES + "<|im_end|>{% endif %}"
        "{% for m in messages %}START{{ m.role + '\\n' }}"
        "{% if m.role == 'assistant' %}" + assistant + "{% else %}{{ m.content }}{% endif %}<|im_end|>"
        "{% endfor %}"
        "{% if add_generation_prompt %}START{{ 'assistant\\n" + opening + "' }}{% endif %}"
    ).replace("START", start)


def each_call(text, separator=""):
    """In `text`, NAME, ARGS and ID stand for a call's."""
    for word, value in (("NAME", "function.name"), ("@ARGS", "function.arguments | tojson"), ("@ID", "id")):
        text = text.replace(word, "{{ c." + value + " }}")
    between = "{% if not loop.first %}{{ '" + separator + "' }}{% endif %}"
    return "{% for c in m.tool_calls or [] %}" + between + text + "{% endfor %}"


def reasoning(opener, closer):
    return (
        "{% if m.reasoning_content %}{{ '"
        + opener
        + "' + m.reasoning_content + '"
        + closer
        + "' }}{% endif %}"
    )


def listed(opener, text):
    return "{% if m.tool_calls %}" + opener + "[" + each_call(text, ", ") + "]{% endif %}"


class Form(NamedTuple):
    template: str
    calls: list[str]
    """How a model writes each of CALLS."""
    joined: str = "{}{}"
    """And both."""
    special: tuple[str, ...] = ()
    added: tuple[str, ...] = ()
    think: str = ""
    """A reasoning block, from where the prompt ends, and what leads to an answer."""
    answer: str = ""


_CONTENT, _TAGS = "{{ m.content }}", ("<think>", "</think>", "<tool_call>", "</tool_call>")
_THINK = reasoning("<think>\\n", "\\n</think>\\n\\n")
_OBJECT = '{"name": "NAME", "arguments": @ARGS}'
_OBJECTS = [json.dumps({"name": name, "arguments": arguments}) for name, arguments in CALLS]
_ARGUMENTS = json.dumps(CALLS[0][1])
_ELEMENTS = (
    "<tool_call>\n<function=NAME>\n{% for key, value in c.function.arguments.items() %}"
    "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)
_ARG_TAGS = (
    "{% for key, value in c.function.arguments.items() %}"
    "<arg_key>{{ key }}</arg_key>\n<arg_value>{{ value }}</arg_value>\n{% endfor %}"
)
_PAIRS = (
    "{% for key, value in c.function.arguments | dictsort %}{{ ',' if not loop.first }}{{ key }}:"
    """{{ '<|"|>' ~ value ~ '<|"|>' if value is string else value }}{% endfor %}"""
)
_HARMONY = (
    "{% if tools %}<|start|>developer<|message|>" + _NAMES + "<|end|>{% endif %}"
    "{% for m in messages %}{% if m.role != 'assistant' %}"
    "<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>"
    "{% elif m.tool_calls %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    + each_call("<|start|>assistant to=functions.NAME<|channel|>commentary json<|message|>@ARGS<|im_end|>")
    + "{% else %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}"
    "{{ '<|im_end|>' if loop.last and not add_generation_prompt else '<|end|>' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
_HERMES = Form(
    chat_template(_THINK + _CONTENT + each_call(f"<tool_call>\n{_OBJECT}\n</tool_call>", "\\n")),
    [f"<tool_call>\n{each}\n</tool_call>" for each in _OBJECTS],
    "{}\n{}",
    added=_TAGS,
    think="<think>\n{}\n</think>\n\n",
)
FORMS = {
    "hermes": _HERMES,
    "hermes, spelled": _HERMES._replace(added=()),
    "hermes, special": _HERMES._replace(added=(), special=_TAGS),
    "xml": Form(
        chat_template(_THINK + _CONTENT + each_call(_ELEMENTS, "\\n"), "<think>\\n"),
        [
            "<tool_call>\n<function=tide>\n<parameter=port>\nHull\n</parameter>\n"
            "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
            "<tool_call>\n<function=tides>\n</function>\n</tool_call>",
        ],
        "{}\n{}",
        added=_TAGS,
        think="{}\n</think>\n\n",
    ),
    "granite 3": Form(
        "{# Calls are a JSON list. #}" + chat_template(_CONTENT + listed("<|tool_call|>", _OBJECT)),
        _OBJECTS,
        "<|tool_call|>[{}, {}]",
        ("<|tool_call|>",),
    ),
    "llama": Form(
        chat_template(
            _CONTENT + each_call('{"name": "NAME", "parameters": @ARGS}', "; "), start="<|start_header_id|>"
        ),
        [each.replace('"arguments"', '"parameters"') for each in _OBJECTS],
        "{}; {}",
        ("<|start_header_id|>", "<|python_tag|>"),
    ),
    "mistral, list": Form(
        chat_template(_CONTENT + listed("[TOOL_CALLS]", _OBJECT[:-1] + ', "id": "@ID"}')),
        [each[:-1] + f', "id": "abcdefgh{n}"}}' for n, each in enumerate(_OBJECTS)],
        "[TOOL_CALLS][{}, {}]",
        ("[TOOL_CALLS]",),
    ),
    "mistral, ids": Form(
        chat_template(_CONTENT + each_call("[TOOL_CALLS]NAME[CALL_ID]@ID[ARGS]@ARGS")),
        [
            f"[TOOL_CALLS]tide[CALL_ID]abcdefgh0[ARGS]{_ARGUMENTS}",
            "[TOOL_CALLS]tides[CALL_ID]abcdefgh1[ARGS]{}",
        ],
        special=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    ),
    "mistral": Form(
        chat_template(reasoning("[THINK]", "[/THINK]") + _CONTENT + each_call("[TOOL_CALLS]NAME[ARGS]@ARGS")),
        [f"[TOOL_CALLS]tide[ARGS]{_ARGUMENTS}", "[TOOL_CALLS]tides[ARGS]{}"],
        special=("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
        think="[THINK]{}[/THINK]",
    ),
    "glm": Form(
        chat_template(
            _THINK + _CONTENT + each_call(f"<tool_call>NAME{{{{ '\\n' }}}}{_ARG_TAGS}</tool_call>", "\\n")
        ),
        [
            "<tool_call>tide\n<arg_key>port</arg_key>\n<arg_value>Hull</arg_value>\n"
            "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>",
            "<tool_call>tides\n</tool_call>",
        ],
        "{}\n{}",
        added=(*_TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        think=_HERMES.think,
    ),
    "gemma 4": Form(
        chat_template(
            reasoning("<|channel>thought\\n", "\\n<channel|>")
            + _CONTENT
            + each_call(f"<|tool_call>call:NAME{{{{ '{{' }}}}{_PAIRS}}}<tool_call|>")
        ),
        [
            '<|tool_call>call:tide{days:2,port:<|"|>Hull<|"|>}<tool_call|>',
            "<|tool_call>call:tides{}<tool_call|>",
        ],
        special=("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
        think="<|channel>thought\n{}\n<channel|>",
    ),
    "lfm2": Form(
        "{# List of tools: [ #}" + chat_template(_CONTENT),
        ['tide(port="Hull", days=2)', "tides()"],
        "<|tool_call_start|>[{}, {}]<|tool_call_end|>",
        ("<|tool_call_start|>", "<|tool_call_end|>"),
    ),
    "gpt-oss": Form(
        _HARMONY,
        [
            f" to=functions.tide<|channel|>commentary json<|message|>{_ARGUMENTS}",
            "<|channel|>commentary to=functions.tides <|constrain|>json<|message|>{}",
        ],
        "{}<|end|><|start|>assistant{}",
        ("<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>"),
        think="<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>",
    ),
}


def one_call(form):
    return form.joined.replace(", {}", "").format(form.calls[0]) if "[" in form.joined else form.calls[0]


def backend(form):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens(list(form.special))
    tokenizer.add_tokens([AddedToken(marker, special=False, normalized=False) for marker in form.added])
    return tokenizer


def reply_format(form):
    return ReplyFormat(Tokenizer(backend(form), {"chat_template": form.template}))


def write_model(folder, form):
    tokenizer = backend(form)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    write_tiny_model(folder, chat_template=form.template, vocab_size=tokenizer.get_vocab_size(), **sizes)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
