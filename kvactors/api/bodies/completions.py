"""The bodies of /v1/chat/completions and /v1/completions."""

from kvactors.api.bodies.common import Alternatives, read_history, read_options, tool_options
from kvactors.api.bodies.fields import REQUIRED, Fields, Json, converted
from kvactors.api.bodies.request import ReplyCount, Request
from kvactors.api.openai_options import final_message_as_prefill

_Prompt = str | list[int]
_CHAT_OPTIONS = (
    *("max_tokens", "max_completion_tokens", "logprobs", "response_format", "reasoning_effort"),
    *("parallel_tool_calls", "prefill"),
)
_DEFAULT_MAX_TOKENS = 16
"""OpenAI's, for /v1/completions."""


def read_chat(fields: Fields) -> Request:
    messages = read_history(fields.take("messages", list[Json], REQUIRED), "messages")
    continues = fields.take("continue_final_message", bool, False)
    fields.refuse("add_generation_prompt", True, not continues, advice="Give continue_final_message too.")
    fields.refuse("modalities", ["text"])
    fields.refuse("audio")
    fields.refuse("functions", [], advice="Give tools.")
    fields.refuse("function_call", "none", "auto", advice="Give tool_choice.")
    tools, choice = fields.take("tools", list[Json], []), fields.take("tool_choice", str | Json, "auto")
    given = fields.take_present(*_CHAT_OPTIONS) | tool_options(tools, choice)
    given["top_logprobs"] = fields.take("top_logprobs", Alternatives) or None
    options = read_options(fields, given)
    if continues:
        messages, options = final_message_as_prefill(messages, options)
    n, continued = fields.take("n", ReplyCount, 1), options["prefill"] if continues else ""
    return Request(messages=messages, n=n, options=options, continued=continued, ignored=fields.ignored())


def read_completion(fields: Fields) -> Request:
    prompt = fields.take("prompt", str | list[int | _Prompt], REQUIRED)
    several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    prompts = converted(prompt if several else [prompt], list[_Prompt], "prompt")
    n, echo = fields.take("n", ReplyCount, 1), fields.take("echo", bool, False)
    fields.refuse("suffix", "")
    fields.refuse("best_of", 1, n)
    given = {"max_tokens": _DEFAULT_MAX_TOKENS, "logprobs": fields.take("logprobs", Alternatives)}
    options = read_options(fields, given | fields.take_present("max_tokens", "response_format"))
    if only_echoes := echo and options["max_tokens"] == 0:
        del options["max_tokens"]
    return Request(
        prompts=prompts, n=n, options=options, echo=echo, only_echoes=only_echoes, ignored=fields.ignored()
    )
