"""Stop strings apply to the answer, and not to the reasoning before it."""

import pytest

THOUGHT = "<think>\nOne.\n\nQ: two.\n</think>\n\n"


@pytest.mark.parametrize("stop", ["\n\n", "Q:", "\n"])
@pytest.mark.parametrize("pause", [0, 9])
def test_a_stop_string_in_the_reasoning_is_passed_over(wearing, script, stop, pause):
    script(rt := wearing("hermes"), f"{THOUGHT}Four.{stop}More<|im_end|>")
    chat = rt.spawn(stop=stop)
    first = chat.generate("Hi", max_tokens=pause or 99)
    reply = chat.generate() if pause else first
    assert (reply.content, reply.stop) == ("Four.", stop)
    assert first.reasoning + reply.reasoning * bool(pause) == "One.\n\nQ: two."


def test_the_closing_marker_stops_the_reasoning(wearing, script):
    script(rt := wearing("hermes"), f"{THOUGHT}Four.<|im_end|>")
    reply = rt.spawn().generate("Hi", stop=["Q:", "</think>"])
    assert (reply.reasoning.strip(), reply.content, reply.stop) == ("One.\n\nQ: two.", "", "</think>")
