"""Spells, encodes and counts tokens without starting a conversation."""

from typing import Any

from kvactors._base.validation import MAX_INT
from kvactors.api.runtime import Runtime
from kvactors.errors import ContextOverflow, InvalidRequest
from kvactors.history.tree import History
from kvactors.templates.prompt_builder import PromptBuilder, check_size


def token_bytes(rt: Runtime, token: int) -> bytes:
    """Returns the bytes that `token` adds in the middle of a text. A control token adds none."""
    return rt._ctx.processor.tokenizer.piece(token)


async def encode_prompts(rt: Runtime, prompts: list[str | list[int]]) -> list[list[int]]:
    """Returns the ids of prompts that have no chat template. Each must leave room for a reply."""
    processor, limit = rt._ctx.processor, rt.max_context

    def encode(prompt: str | list[int]) -> list[int]:
        if isinstance(prompt, str):
            check_size(len(prompt), 0, limit)
            tokens, prefix = processor.encode(prompt), processor.tokenizer.prefix
            prompt = tokens if tokens[: len(prefix)] == prefix else prefix + tokens
        if not prompt:
            raise InvalidRequest("The prompt is empty, so there is nothing to continue.")
        if len(prompt) >= limit:
            raise ContextOverflow(0, len(prompt) + 1, limit)
        processor.check_tokens(prompt, "prompt")
        return prompt

    return await processor.run(lambda: list(map(encode, prompts)), History(), prompts)


async def count_prompt_tokens(rt: Runtime, messages: list[dict[str, Any]], changes: dict[str, Any]) -> int:
    """Returns the `usage.prompt_tokens` of a reply to clean messages, even if they overflow the context."""
    processor = rt._ctx.processor
    options = processor.merge(processor.defaults, changes)
    history = await processor.compose(
        lambda builder: builder.appended(messages), History(), options, messages, limit=MAX_INT
    )
    prompt = await processor.compose(PromptBuilder.carried_on, history, options, limit=MAX_INT)
    return len(prompt.log.tokens)
