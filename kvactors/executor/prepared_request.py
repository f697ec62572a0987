"""A request, checked and put in a conversation's terms."""

from dataclasses import dataclass
from typing import Any

from kvactors._base.validation import checked
from kvactors.api.request_checks import RequestChecks
from kvactors.api.runtime import RuntimeBase
from kvactors.api.stream import Pending
from kvactors.errors import ContextOverflow, InvalidRequest
from kvactors.executor.requests import Request, Response, Result
from kvactors.options import Options
from kvactors.replies import Delta, Reply

NO_END = -1


@dataclass(frozen=True, kw_only=True)
class PreparedRequest:
    name: str | None
    """The conversation that it starts or continues. None stands for a temporary one."""
    tokens: list[int]
    options: dict[str, Any]
    streaming: bool
    end_id: int | None
    client_id: int | None
    has_text: bool

    @property
    def defaults(self) -> dict[str, Any]:
        """The options that a conversation which starts with this request keeps for later ones."""
        return {name: value for name, value in self.options.items() if name == "encoder_tokens"}

    def partial(self, request_id: int, delta: Delta) -> Response:
        result = Result(list(delta.tokens), False, None, self._text(delta.text), delta.logprobs)
        return Response(request_id, result, client_id=self.client_id)

    def final(self, request_id: int, pending: Pending[Reply]) -> Response:
        try:
            reply = pending.result()
        except Exception as error:
            return self.failed(request_id, error)
        ended = reply.finish_reason == "stop" and reply.tokens[-1:] == [self.end_id]
        new = Delta("", []) if self.streaming else reply
        reason = "eos" if ended else reply.finish_reason
        result = Result(new.tokens, True, reason, self._text(new.text), new.logprobs, reply.usage)
        return Response(request_id, result, client_id=self.client_id)

    def failed(self, request_id: int, error: BaseException) -> Response:
        return Response(request_id, error=f"{type(error).__name__}: {error}", client_id=self.client_id)

    def _text(self, text: str) -> str | None:
        return text if self.has_text else None


def prepare(request: Request, rt: RuntimeBase, name: str | None, earlier: Options | None) -> PreparedRequest:
    """Raises for all that is known to be wrong before the request starts.

    `earlier` are the options of the conversation that it continues, if it continues one.
    """
    checks, limit = RequestChecks(rt), rt.max_context
    tokens = checked(request.input_token_ids, list[int], "input_token_ids")
    if not tokens and earlier is None:
        raise InvalidRequest("input_token_ids is empty, and there is no conversation to continue.")
    checks.tokens(tokens, "input_token_ids")
    changes = request.options | {"max_tokens": request.max_tokens}

    if request.encoder_input_token_ids is not None:
        changes["encoder_tokens"] = request.encoder_input_token_ids
    elif checks.encoder and earlier is None and "encoder_tokens" not in changes:
        if (start := checks.encoder.decoder_start) is None:
            raise InvalidRequest(
                "The model has no config that names its decoder_start_token_id. Give that id as "
                "input_token_ids, and the encoder's input as encoder_input_token_ids."
            )
        changes["encoder_tokens"], tokens = tokens, [start]
    if len(tokens) >= limit:
        raise ContextOverflow(0, len(tokens) + 1, limit, "Send less, or raise max_context or kv_budget.")

    options = checks.merged(earlier or rt.defaults, changes)
    stops = [] if request.stop_words is None else checked(request.stop_words, list[list[int]], "stop_words")
    end_id = None if request.end_id is None else checked(request.end_id, int, "end_id")
    ending: dict[str, Any] = {} if end_id is None else {"ignore_eos": True}
    if end_id is not None and end_id != NO_END:
        checks.tokens([end_id], "end_id")
        stops.append([end_id])
    if stops:
        ending["stop_tokens"] = options.stop_tokens + stops
    options = checks.merged(options, ending)
    checks.grammar(options)
    return PreparedRequest(
        name=name,
        tokens=tokens,
        options={option: getattr(options, option) for option in changes | ending},
        streaming=checked(request.streaming, bool, "streaming"),
        end_id=end_id,
        client_id=None if request.client_id is None else checked(request.client_id, int, "client_id"),
        has_text=checks.has_tokenizer,
    )
