"""A step as an event, for a runtime that traces them."""

import numpy as np

from kvactors.engine.scheduler import Planned, Scheduler
from kvactors.events import Stepped, StepRow
from kvactors.kvcache.base import Logits


def describe_step(device: str, scheduler: Scheduler, plan: list[Planned], logits: Logits | None) -> Stepped:
    """The step that was just recorded. With `logits`, it carries tensors."""
    rows = [
        StepRow(
            actor=ticket.job.name,
            prefill=prefill,
            computed=len(row.tokens),
            cached=ticket.job.cached,
            generated=len(ticket.job.tokens) - ticket.job.prompt_length,
            prefilled=min(row.slot.length, ticket.job.prompt_length),
            logits=row.logits,
            done=ticket.job.done,
        )
        for (ticket, row, _), prefill in zip(plan, scheduler.last.prefills, strict=True)
    ]
    ids = [token for planned in plan for token in planned.row.tokens]
    return Stepped(
        device=device,
        step=scheduler.totals.steps,
        seconds=scheduler.last.seconds,
        rows=rows,
        running=len(scheduler.queues.running),
        queued=len(scheduler.queues.waiting),
        kv=scheduler.queues.engine.use(),
        tensors={} if logits is None else {"input_ids": np.array(ids), "logits": logits.copy()},
    )
