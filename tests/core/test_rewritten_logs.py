"""A rewind gives back the very log that a turn was added to, also where the template rewrote that."""

import pytest

from tests.templates.wearing import OWN, start, write_tokenizer, write_weights


@pytest.fixture(scope="module")
def moving(tmp_path_factory):
    """Its template moves the system prompt to the last question, and closes a reply that was cut off."""
    tokenizer = write_tokenizer(tmp_path_factory.mktemp("t"), (OWN / "moving.jinja").read_text("utf-8"))
    with start(write_weights(tmp_path_factory.mktemp("w")), tokenizer, max_context=200) as rt:
        yield rt


def overflow(chat):
    while len(chat.messages) == len(chat.history):
        chat.append("U" * 20)
        chat.append("A", role="assistant")


@pytest.mark.parametrize(
    "change",
    [
        lambda chat: chat.compact("S", keep_turns=1),
        lambda chat: chat.rewind(to=chat.spans[-2].start),
        overflow,
    ],
    ids=["compact", "cut", "overflow"],
)
@pytest.mark.parametrize(
    "turn",
    [
        lambda chat: chat.generate("Z"),
        lambda chat: (chat.generate("Z"), chat.edit(-2, "Y")),
        lambda chat: chat.generate("Z" * 120),
    ],
    ids=["generate", "edit", "long"],
)
def test_a_rewind_restores_a_context_that_changed_between_messages(moving, change, turn):
    letter = moving.encode("x")[0]
    with moving.spawn("Rules", max_tokens=2, logit_bias={letter: 1e6}, on_overflow="drop_oldest") as chat:
        chat.generate("One")
        chat.generate("Two")
        change(chat)
        before, mark = (chat.tokens, chat.messages), (alone := moving.group([chat])).mark()
        turn(chat)
        chat.rewind()
        assert (chat.tokens, chat.messages) == before
        turn(chat)
        alone.rewind(mark)
        assert (chat.tokens, chat.messages) == before
