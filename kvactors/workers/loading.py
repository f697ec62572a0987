"""Getting a model, and its draft model, ready for one device's engine."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

from msgspec import structs

from kvactors.backends.check.self_check import warm_up
from kvactors.backends.devices import DevicePlan
from kvactors.backends.runner import Backend
from kvactors.backends.select import build_backend
from kvactors.engine.draft_model import DraftModel
from kvactors.engine.engine import Loaded
from kvactors.errors import InvalidRequest, ModelError
from kvactors.events import Event
from kvactors.models import Model, load_model
from kvactors.sampling import sampler
from kvactors.settings import Settings
from kvactors.tokenizer.tokenizer import Tokenizer

logger = logging.getLogger("kvactors")


@dataclass(frozen=True)
class BackendLoader:
    model: Model
    plan: DevicePlan
    settings: Settings
    draft: Model | None = None

    def load(self, emit: Callable[[Event], None]) -> Loaded:
        """Chooses, builds and times a backend. `emit` takes its cache's events."""
        sampler.kernels()  # Without them, every request would fail.
        backend = build_backend(self.model, self.plan, self.settings)
        draft = self._load_draft(self.draft, backend) if self.draft else None
        cost_model = warm_up(backend, self.model.vocab_size)
        if "blocks" in self.settings.trace:
            backend.cache.trace_blocks(lambda event: emit(structs.replace(event, device=self.plan.label)))
        return Loaded(backend, cost_model, draft)

    def _load_draft(self, model: Model, large: Backend) -> DraftModel | None:
        """The two caches divide the budget, so that both hold as many tokens."""
        label, capabilities = self.plan.label, large.cache.capabilities
        if not capabilities.drafts:
            logger.warning("%s does without the draft model, as its engine cannot take a token back.", label)
            return None
        plan = replace(self.plan, label=f"{label} (draft)", engine="paged", host_budget=0, disk_budget=0)
        try:
            small = build_backend(model, plan, self.settings)
        except ModelError as error:
            logger.warning("%s does without the draft model. %s", label, error)
            return None
        length = min(capabilities.context, small.cache.capabilities.context)
        costs = small.cache.cost(length), large.cache.cost(length)
        small.cache.set_budget(capabilities.budget * costs[0] // sum(costs))
        large.cache.set_budget(capabilities.budget - small.cache.capabilities.budget)
        if min(small.cache.capabilities.context, large.cache.capabilities.context) < min(length, 32):
            raise InvalidRequest(f"kv_budget is {capabilities.budget} bytes, too few for a draft model too.")
        return DraftModel(
            small, warm_up(small, model.vocab_size), min(model.vocab_size, self.model.vocab_size)
        )


def load_draft(source: str, model: Model) -> Model:
    """Loads a draft model, and refuses it unless its ids mean what those of `model` mean.

    Either may have added tokens that the other lacks, as the sizes of one family often do.
    """
    draft = load_model(source)
    if draft.encoder or model.encoder:
        raise InvalidRequest("An encoder-decoder pair can neither have a draft model nor be one.")
    ours, theirs = (Tokenizer.load(each.tokenizer).backend for each in (model, draft))
    if ours.get_vocab(with_added_tokens=False) != theirs.get_vocab(with_added_tokens=False):
        names = [
            (ours.id_to_token(n), theirs.id_to_token(n))
            for n in range(max(model.vocab_size, draft.vocab_size))
        ]
        added = ours.get_added_tokens_decoder().keys() | theirs.get_added_tokens_decoder().keys()
        for token, (our, their) in enumerate(names):
            if our and their and our != their and token not in added:
                raise InvalidRequest(
                    f"{draft.name} cannot draft for {model.name}, as it has another tokenizer: token {token} "
                    f"is {their!r} in one and {our!r} in the other. Use a smaller model of the same family."
                )
    return draft
