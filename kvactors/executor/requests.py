"""What an executor takes, and what it answers with."""

from typing import Any

import msgspec

from kvactors.api.conversation import ConversationBase, Ids
from kvactors.replies import FinishReason, TokenLogprob, Usage


class Request:
    """Generate up to `max_tokens` after `input_token_ids`. It is copied and checked when it is enqueued."""

    def __init__(
        self,
        input_token_ids: Ids,
        max_tokens: int,
        streaming: bool = False,
        *,
        end_id: int | None = None,
        stop_words: list[list[int]] | None = None,
        encoder_input_token_ids: Ids | None = None,
        conversation: str | ConversationBase | None = None,
        client_id: int | None = None,
        **options: Any,
    ) -> None:
        """`end_id` replaces the model's own, and -1 means none. `conversation` names one to continue, or
        to start and keep. `options` are those of `generate`, such as `temperature` and `seed`."""
        self.input_token_ids = input_token_ids
        self.max_tokens = max_tokens
        self.streaming = streaming
        self.end_id = end_id
        self.stop_words = stop_words
        self.encoder_input_token_ids = encoder_input_token_ids
        self.conversation = conversation
        self.client_id = client_id
        self.options = options

    def __repr__(self) -> str:
        return f"Request({', '.join(f'{name}={value!r:.80}' for name, value in vars(self).items())})"


class Result(msgspec.Struct, frozen=True):
    output_token_ids: list[int]
    """The tokens that no earlier result of the request held. Never the input."""
    is_final: bool
    finish_reason: FinishReason | None = None
    """Only the final result has a reason, and `usage`."""
    text: str | None = None
    """What `output_token_ids` add to the text. None without a tokenizer."""
    logprobs: list[TokenLogprob] | None = None
    usage: Usage | None = None


class Response(msgspec.Struct, frozen=True):
    """Either a result or an error. An error is the last response of its request."""

    request_id: int
    result: Result | None = None
    error: str | None = None
    client_id: int | None = None

    def has_error(self) -> bool:
        return self.error is not None

    @property
    def error_msg(self) -> str:
        return self.error or ""
