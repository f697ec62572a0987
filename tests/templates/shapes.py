"""Histories that clients send, each as letters: system, user, assistant, call, tool's result, empty reply."""

from tests.templates.wearing import assistant, call, log, result, user

SHAPES = "s ssu suu sau sa suasu susau uas ua uaau ueu sct uctu uct ucu uact uat tu uctctau uctsa".split()  # noqa: SIM905


def history(shape):
    messages, call_id = [], "abc123XYZ"
    for index, letter in enumerate(shape):
        text = f"Text {index}."
        if letter == "c":
            call_id = f"call_{index}"
        messages.append(
            {
                "s": {"role": "system", "content": text},
                "u": user(text),
                "a": assistant(text),
                "e": assistant(),
                "c": assistant(tool_calls=[call(call_id=call_id, port=text)]),
                "t": result(text, call_id),
            }[letter]
        )
    return messages


def check_shape(rt, shape, tools=None):
    """The model sees each message once, whether they come at once or one by one, and the chat can go on."""
    messages = history(shape)
    [letter] = rt.encode("x")
    options = {"tools": tools, "max_tokens": 1, "logit_bias": {letter: 1e6}}
    with rt.spawn(messages=messages, **options) as whole, rt.spawn(**options) as stepwise:
        for message in messages:
            stepwise.append(**message)
        for chat in (whole, stepwise):
            chat.generate()
            assert chat.messages[:-1] == messages
        assert log(whole) == log(stepwise)
        whole.generate("And then?")
        shown = log(whole)
    for index, kind in enumerate(shape):
        assert shown.count(f"Text {index}.") == (kind != "e"), shown


def check_compact(rt, tools=None):
    """A summary reaches the model beside the system prompt, and takes the place of an earlier one."""
    with rt.spawn(messages=history("suauctaua"), tools=tools, max_tokens=1) as chat:
        for summary, keep_turns, kept in (("ZEBRA", 2, 7), ("OKAPI", 0, 0)):
            chat.compact(summary, keep_turns=keep_turns)
            chat.generate("Go on.")
            shown = log(chat)
            assert (shown.count("Text 0."), shown.count("Text ")) == (1, max(kept, 1))
            assert ("ZEBRA" in shown, "OKAPI" in shown) == (summary == "ZEBRA", summary == "OKAPI")
