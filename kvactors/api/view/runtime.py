"""A runtime's conversations as the rows of a table."""

from typing import Any

from kvactors.api.runtime import RuntimeBase


def actor_rows(runtime: RuntimeBase) -> dict[str, tuple[Any, ...]]:
    """Returns rows as actor_table.js reads them. The "@" keeps "__proto__" an ordinary key there."""
    rows = {}
    for actor in runtime._ctx.registry.living():
        stats, lineage = actor.stats(), actor.lineage
        lengths = stats.tokens, stats.kv_length, stats.shared_tokens, stats.parked_tokens
        rows[f"@{actor.name}"] = (
            stats.state,
            stats.device,
            stats.queued,
            *lengths,
            lineage.parent,
            lineage.forked_at,
        )
    return rows
