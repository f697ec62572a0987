"""Replaying a recording that has tools on a model that takes none."""

import logging

from kvactors.api.runtime import Runtime
from kvactors.errors import ContextOverflow, InvalidRequest
from kvactors.sim.scripts import Said, Script

logger = logging.getLogger("kvactors")
_CALL = {"id": "call00001", "type": "function", "function": {"name": "now", "arguments": {}}}
_TRIAL: list[Said] = [
    {"role": "user", "content": "When?"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "9", "tool_call_id": _CALL["id"]},
]


async def fitted(scripts: list[Script], runtime: Runtime) -> list[Script]:
    """Returns `scripts`, less their tools and calls if the model refuses those. The tools' results stay."""
    plain = list(map(_without_tools, scripts))
    if plain == scripts:
        return scripts
    try:
        # The trial has a salt, so that no user finds a prefix of it in the cache.
        await runtime.complete(
            _TRIAL, tools=[{"name": "now"}], tool_choice="required", max_tokens=1, cache_salt="trial"
        )
    except ContextOverflow:
        pass  # The users will meet this too, and it counts against them.
    except InvalidRequest as error:
        logger.warning("The recorded tools and calls are left out, so prompts are shorter. %s", error)
        return plain
    return scripts


def _without_tools(script: Script) -> Script:
    def kept(messages: list[Said]) -> list[Said]:
        return [
            {"role": message["role"], "content": message["content"]} if message["role"] == "tool" else message
            for message in messages
            if "tool_calls" not in message
        ]

    return Script([turn for turn in map(kept, script.turns) if turn], kept(script.opening))
