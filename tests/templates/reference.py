"""What transformers makes of a chat template, to hold a runtime against."""

import json
import os
from pathlib import Path

from tests.templates.wearing import OWN, TOOLS, assistant, call, say, user

SYSTEM = {"role": "system", "content": "Be brief."}


def template_files():
    """The project's own, and those in the folder $TEMPLATES."""
    files = sorted(OWN.glob("*.jinja"))
    if folder := os.environ.get("TEMPLATES"):
        given = sorted(Path(folder).glob("*.jinja"))
        assert given, f"TEMPLATES={folder} has no .jinja file"
        files += given
    return files


def shared(first, second):
    """The length of their common start."""
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (They are not paths.)


class Reference:
    def __init__(self, folder):
        from transformers import PreTrainedTokenizerFast

        self.tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        self.source, self.args, self._computed = self.tokenizer.chat_template, {}, {}
        # transformers cannot render a template that loops over `tools` untested, unless it is given a list.
        self._no_tools = None
        self._no_tools = None if self.text([user("a")]) else []
        self.system = [SYSTEM] if SYSTEM["content"] in self.text([SYSTEM, user("a")]) else []
        closing = self.ids(self.text([user("a"), assistant("A!")], None, False).rpartition("A!")[2])
        added, eos = self.tokenizer.added_tokens_decoder, self.tokenizer.eos_token_id
        self._ends = [eos, eos + 1, *[token for token in closing if token in added][:1]]
        self.lists_tools = "wind" in self.text([user("a")], TOOLS)
        self.shows_calls = "Cork" in self.text([user("a"), assistant(tool_calls=[call()])], TOOLS, False)

    def text(self, messages, tools=None, reply=True):
        """Empty if the template raises."""
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools or self._no_tools, add_generation_prompt=reply, tokenize=False, **self.args
            )
        except Exception:
            return ""

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def prompt_ends_in(self, *markers):
        return self.text([user("Q?")]).rstrip().endswith(markers)

    def as_taken(self, message):
        """`message` with its reasoning and calls where this template has a place for them."""
        message = dict(message)
        if calls_as_text := "tool_calls" in message and not self.shows_calls:
            [made] = message.pop("tool_calls")
            if "List of tools" in self.source:
                message["content"] += '<|tool_call_start|>[tide(port="Cork")]<|tool_call_end|>'
            else:
                message["content"] += f"<|tool_call|>[{json.dumps(made['function'])}]"
        if (thought := message.pop("reasoning_content", None)) is None:
            return message
        for key in ("reasoning_content", "thinking"):
            if thought in self.text(
                [user("a"), assistant(tool_calls=[call()], **{key: thought})], None, False
            ):
                return message | {key: thought}
        block = (
            f"[THINK]{thought}[/THINK]" if "[THINK]" in self.source else f"<think>\n{thought}\n</think>\n\n"
        )
        kept = thought in self.text([user("a"), assistant(block + "b"), user("c"), assistant("d")])
        return message | {"content": block + message["content"]} if kept or calls_as_text else message

    def written(self, message, tools=None):
        """What a model that was trained on the template writes for `message`, up to its end of turn."""
        question, thought = [user("Q?")], message.get("reasoning_content", "")
        texts = self.text(question, tools), self.text([*question, self.as_taken(message)], tools, False)
        asking, given = (self.ids(text.rpartition("Q?")[2]) for text in texts)
        tokens, eos = given[shared(asking, given) :], self.tokenizer.eos_token_id
        length = next((at + 1 for at, token in enumerate(tokens) if token in self._ends), None)
        text = self.tokenizer.decode(tokens[:length] if length else [*tokens, eos])
        if self.prompt_ends_in("<think>") and "</think>" not in text:
            return f"{thought}\n</think>\n\n{text}"
        if thought in text:
            return text
        if "<|channel>" in self.source:
            return f"<|channel>thought\n{thought}\n<channel|>{text}"
        return f"<think>\n{thought}\n</think>\n\n{text}"

    def check(self, chat, reply, tools=None, messages=None):
        """The prompt of `reply`, which is the last in `chat`, is the rendering of what came before."""
        wanted = self.text(messages or [self.as_taken(m) for m in chat.messages[:-1]], tools)
        prompt = chat.tokens[: reply.usage.prompt_tokens]
        assert chat.decode(prompt) == wanted
        assert prompt == self.ids(wanted)

    def check_whole(self, chat, tools=None):
        assert chat.tokens == self.ids(self.text(chat.messages, tools, False))

    def turn(self, chat, prompt, text=None, *, listed=None, **options):
        """The model writes `text`. What the last turn computed is reused, as far as the template kept it."""
        reply = say(chat, prompt, text or self.written(assistant("Fine.")), **options)
        self.check(chat, reply, listed or chat.options.tools)
        unchanged = shared(self._computed.get(chat.name, []), chat.tokens[: reply.usage.prompt_tokens - 1])
        assert reply.usage.cached_tokens >= unchanged
        self._computed[chat.name] = chat.tokens[:-1]
