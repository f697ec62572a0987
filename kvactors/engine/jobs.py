"""What an engine is given, and what it reports. All of it is plain data that can cross processes."""

from typing import Literal

from msgspec import Struct

from kvactors.errors import KvActorsError
from kvactors.kvcache.base import NO_KEY, CacheKey, KvImage, Logits, Tokens
from kvactors.options import Options
from kvactors.replies import Delta, FinishReason, TokenLogprob

Phase = Literal["queued", "prefill", "decode"]
HEADER_TOKENS = 16


class Job(Struct, frozen=True, kw_only=True):
    name: str
    """The conversation's name, for traces."""
    tokens: Tokens
    options: Options
    starts: Tokens = ()
    """Where each message starts in `tokens`."""

    @property
    def boundaries(self) -> Tokens:
        """The lengths that the log is likely to be cut back to, in rising order.

        The prompt's end is one, unless only a reply's header lies between it and the last message's start.
        """
        end = len(self.tokens)
        return self.starts if self.starts and end - self.starts[-1] <= HEADER_TOKENS else (*self.starts, end)

    @property
    def cache_key(self) -> CacheKey:
        return CacheKey.of(self.options)


class GenerateJob(Job, frozen=True, kw_only=True):
    limit: int
    """The most tokens that the log may have."""
    reply_start: int
    """Where the open reply begins in `tokens`. Penalties and the grammar count from there."""
    noise_start: int | None = None
    """Where in `tokens` the noise's positions count from, if not from `reply_start`."""
    lead_start: int | None = None
    """Where the template's text begins that may open the reply's reasoning. None outside a reply."""
    opening: bool = False
    """Whether the next token is the first of a message's content."""
    hints: tuple[bytes, ...] | None = None
    """Packed token runs to draft from, besides the log. None turns speculation off."""
    generated: Tokens = ()
    """What another engine has already delivered of this reply."""

    @property
    def room(self) -> int:
        """The most tokens that the reply may have."""
        return min(self.limit - len(self.tokens), self.options.max_tokens)


class FeedJob(Job, frozen=True, kw_only=True):
    """Computes the KV of `tokens`. `Update.result` has the logits of the positions from `wanted` on."""

    wanted: int

    @property
    def boundaries(self) -> Tokens:
        """Leaves out the job's end, as a caller's own decoding loop feeds each token in a job."""
        return self.starts


class ScoreJob(Job, frozen=True, kw_only=True):
    """Scores the tokens of each continuation of `tokens`, for `Update.scores`."""

    continuations: list[list[int]]
    top: int | None = None
    """How many of the likeliest alternatives each score lists."""


class Update(Struct, kw_only=True):
    """A job's progress in one step. Its last deltas come together with its ending."""

    deltas: list[Delta] = []
    phase: Phase = "queued"
    cached: int = 0
    """Prompt tokens that needed no computing."""
    drafted: int = 0
    accepted: int = 0
    resumed: bool = False
    """Whether the grammar continues what an earlier call wrote."""
    finished: bool = False
    """The job has left the engine: complete, unless `error` or `outgrown` is set."""
    finish_reason: FinishReason | None = None
    stop: str | None = None
    """The stop string that ended the reply."""
    result: Logits | None = None
    scores: list[list[TokenLogprob]] = []
    error: KvActorsError | None = None
    outgrown: int = 0
    """The context that the job needs, if that is more than this engine has."""


class Align(Struct, frozen=True):
    """Hold the longest prefix of `tokens` that needs no computing, and let go of the rest."""

    seq_id: int
    tokens: Tokens
    key: CacheKey = NO_KEY


class Fork(Struct, frozen=True):
    """Give `twin_id` what `seq_id` has of `tokens`."""

    seq_id: int
    twin_id: int
    tokens: Tokens


class Park(Struct, frozen=True):
    seq_id: int


class Export(Struct, frozen=True):
    """Copy the KV out. The image comes with a later step's output."""

    seq_id: int


class Import(Struct, frozen=True):
    """Replace the KV with `image`, unless that has another layout or is too long."""

    seq_id: int
    image: KvImage


class Free(Struct, frozen=True):
    """Abort the job, if there is one, and let go of the KV."""

    seq_id: int


KvOp = Align | Fork | Park | Export | Import | Free
