"""POST /v1/chat/completions"""

from collections import Counter
from typing import Annotated

from msgspec import Meta

from kvactors._base.chat_messages import clean_prompt
from kvactors.api.runtime import Runtime
from kvactors.errors import InvalidRequest
from kvactors.messages import Generate, Sample
from kvactors.replies import Delta, Reply, ToolCall
from kvactors.server import choices
from kvactors.server.errors import ApiError
from kvactors.server.exchange import Answer, Exchange, Json, encode
from kvactors.server.generation import generating
from kvactors.server.logprobs import MAX_TOP, chat_logprobs
from kvactors.server.params import REQUIRED, Metadata, Params

_OPTIONS = (
    *("max_tokens", "max_completion_tokens", "logprobs", "response_format", "reasoning_effort"),
    *("tools", "tool_choice", "parallel_tool_calls", "prefill"),
)


async def create(exchange: Exchange) -> Answer:
    service, params = exchange.service, Params(exchange)
    exchange.admit(n := params.take("n", choices.Count, 1))
    try:
        messages = clean_prompt(params.take("messages", list[Json], REQUIRED))
    except InvalidRequest as error:
        raise ApiError(400, str(error), param="messages") from None
    params.allow_only("modalities", ["text"])
    params.allow_only("verbosity", "medium")
    params.allow_only("functions", [])
    params.allow_only("function_call", "none")
    params.allow_only("store", False)
    params.take("metadata", Metadata)
    params.take("prediction", Json)  # It only makes a reply quicker, as speculation does here.
    given = params.take_present(*_OPTIONS)
    if top := params.take("top_logprobs", Annotated[int, Meta(ge=0, le=MAX_TOP)]):
        given["top_logprobs"] = top
    options = {"max_tokens": service.rt.max_context} | params.options(given)
    shape = _ChatShape(service.rt)
    async with generating(service) as generation:
        await generation.start(messages, options, Generate() if n == 1 else Sample(n=n))
        return await choices.answer(exchange, params, generation, shape, n=n)


class _ChatShape:
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, rt: Runtime) -> None:
        self._rt = rt
        self._calls_sent = Counter[int]()

    def whole(self, index: int, reply: Reply) -> Json:
        content = reply.content or (None if reply.tool_calls else "")
        message = {"role": "assistant", "content": content, "refusal": None, **_reasoning(reply)}
        if reply.tool_calls:
            message["tool_calls"] = [_call(call) for call in reply.tool_calls]
        reason = choices.finish_reason(reply)
        return {"message": message, "logprobs": self._logprobs(reply), "finish_reason": reason}

    def opening(self, index: int) -> Json:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}

    def piece(self, delta: Delta) -> Json | None:
        change, logprobs = _reasoning(delta), self._logprobs(delta)
        if delta.content:
            change["content"] = delta.content
        if delta.tool_calls:
            numbered = enumerate(delta.tool_calls, self._calls_sent[delta.index])
            change["tool_calls"] = [{"index": number, **_call(call)} for number, call in numbered]
            self._calls_sent[delta.index] += len(delta.tool_calls)
        if change or (logprobs and logprobs["content"]):
            return {"delta": change, "logprobs": logprobs, "finish_reason": None}
        return None

    def closing(self, index: int, reply: Reply) -> Json:
        return {"delta": {}, "logprobs": None, "finish_reason": choices.finish_reason(reply)}

    def _logprobs(self, written: Reply | Delta) -> Json | None:
        if written.logprobs is None:
            return None
        return {"content": chat_logprobs(self._rt, written.logprobs), "refusal": None}


def _reasoning(written: Reply | Delta) -> Json:
    """OpenAI has no field for it, and clients know one or the other of these."""
    return dict.fromkeys(("reasoning_content", "reasoning"), written.reasoning) if written.reasoning else {}


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": encode(call.arguments).decode()}
    return {"id": call.id, "type": "function", "function": function}
