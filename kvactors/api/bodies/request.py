"""A request in the runtime's terms, and what the server and `kvactors batch` send to have it answered."""

from typing import Annotated

from msgspec import UNSET, Meta, Struct

from kvactors.api.bodies.fields import Json
from kvactors.api.conversation import Conversation
from kvactors.api.map import derive_seed
from kvactors.api.runtime import Runtime
from kvactors.api.stream import Pending
from kvactors.messages import MAX_SAMPLES, Feed, Generate, Sample, ScoreTokens
from kvactors.replies import TokenLogprob

ReplyCount = Annotated[int, Meta(ge=1, le=MAX_SAMPLES)]


class Request(Struct, kw_only=True):
    messages: list[Json] = []
    prompts: list[str | list[int]] = []
    """Text or ids to continue with no chat template, in place of `messages`."""
    n: int = 1
    """The number of replies to the messages, or to each prompt."""
    options: Json
    """Only the options that the body gives."""
    echo: bool = False
    """Whether the answer repeats each prompt."""
    only_echoes: bool = False
    """Whether the model is to add nothing to them."""
    continued: str = ""
    """The text of a last message that the reply continues. It is the prefill, and no part of the answer."""
    ignored: list[str]
    """The names of the fields that were left out."""

    @property
    def known_content(self) -> str:
        """The start of a reply's content that the client sent itself: `continued`, past any reasoning."""
        text = self.continued
        return text.partition("</think>")[2].lstrip() if text.lstrip().startswith("<think>") else text

    @property
    def scores_prompts(self) -> bool:
        return self.echo and "logprobs" in self.options

    async def spawn(self, rt: Runtime) -> Conversation:
        """Returns a temporary conversation for one `reply_message` or one `score`."""
        return await rt.spawn(messages=self.messages, temporary=True, **self.options)

    def reply_message(self, tokens: list[int] | None = None, sample: int = 0) -> Generate | Sample:
        """Asks for all the replies to `messages`, or for reply number `sample` to a prompt's `tokens`."""
        if tokens is None:
            return Generate() if self.n == 1 else Sample(n=self.n)
        seed = self.options.get("seed")
        return Generate(
            tokens=tokens, seed=derive_seed(seed, sample) if sample and seed is not None else UNSET
        )

    def score(self, chat: Conversation, tokens: list[int]) -> Pending[list[TokenLogprob]]:
        """Starts to score all but the first of a prompt's tokens. `chat` then closes."""
        chat.submit(Feed(tokens[:1], logits=None))
        return chat.submit(ScoreTokens(tokens[1:], self.options["logprobs"])).then_close()
