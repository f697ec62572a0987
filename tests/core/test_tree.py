import random

import pytest

import kvactors as kv
from tests.core.test_transcript import DROPS_THINKING, SYSTEM_IN_USER, chatml
from tests.helpers import computed, exactly
from tests.tiny import CHATML, write_tiny_model

WILD = {"temperature": 5.0, **exactly(8)}


def said(chat):
    return [message["content"] for message in chat.history]


def versions(chat, index):
    return [node.content + "*" * node.selected for node in chat.alternatives(index)]


def test_every_version_stays_and_comes_back_with_what_followed_it(rt, oracle):
    chat = rt.spawn("Rules")
    chat.generate("one", regex="a")
    chat.regenerate(regex="b")
    chat.generate("two", regex="c")
    tokens = chat.tokens
    assert chat.edit(1, "uno", regex="d").text == "d"
    assert (said(chat), versions(chat, 1)) == (["Rules", "uno", "d"], ["one", "uno*"])
    chat.select(-2, 0)
    assert (said(chat), versions(chat, 2)) == (["Rules", "one", "b", "two", "c"], ["a", "b*"])
    assert chat.tokens == tokens
    chat.select(2, 0)
    assert chat.edit(-1, "by hand") is None
    assert (versions(chat, -1), rt.decode(chat.tokens)) == (["a", "b", "by hand*"], chatml(chat.messages))
    oracle.check(chat, "three")


def test_selecting_computes_nothing_that_is_cached(quick):
    chat = quick.spawn(**WILD)
    chat.generate("Hello")
    held = chat.kv_length
    assert chat.regenerate().usage.cached_tokens == len(chat.tokens) - 9
    work = computed(quick)
    chat.select(-1, 0)
    assert (chat.kv_length, computed(quick)) == (held, work)


def test_samples_share_their_prompt_and_each_can_be_drawn_again(rt, oracle):
    chat, prompt = rt.spawn(**WILD, logprobs=3), "Hello world, " * 8
    replies = chat.sample(prompt, n=4)
    assert computed(rt) <= replies[0].usage.prompt_tokens + 4 * 8
    assert replies[0].usage.cached_tokens == 0
    assert len({tuple(reply.tokens) for reply in replies}) == 4
    assert [list(node.tokens) for node in chat.alternatives(-1)] == [reply.tokens for reply in replies]
    assert [node.selected for node in chat.alternatives(-1)] == [True, False, False, False]
    assert rt.stats().devices[0].conversations == 1
    chat.select(-1, 2)
    oracle.check_reply(chat, replies[2])
    assert rt.spawn(**WILD).generate(prompt, seed=replies[2].seed).tokens == replies[2].tokens


def test_the_new_verbs_stream_and_submit(quick):
    chat = quick.spawn(**WILD)
    with chat.stream(kv.Sample("Hello", n=3)) as turn:
        deltas = list(turn)
    texts = ["".join(delta.text for delta in deltas if delta.index == n) for n in range(3)]
    assert texts == [reply.text for reply in turn.replies]
    with chat.stream(kv.Regenerate(regex="abc")) as turn:
        first = next(turn).text
        assert versions(chat, -1)[3:] == [f"{first}*"]
    assert (turn.reply.finish_reason, said(chat)) == ("cancelled", ["Hello", first])
    assert chat.submit(kv.Edit(0, "Bye", regex="ok")).result().text == "ok"
    assert [reply.text for reply in chat.submit(kv.Sample(n=2, regex="no")).result()] == ["no", "no"]
    assert versions(chat, -1) == ["ok", "no*", "no"]


def test_a_verb_that_fails_or_delivers_nothing_leaves_the_tree_as_it_was(quick, hashed):
    chat = quick.spawn(**WILD)
    with pytest.raises(kv.InvalidRequest, match="none to regenerate"):
        chat.regenerate()
    chat.generate("Hello")
    before = chat.tree, chat.tokens
    for message, cause in [
        (kv.Edit(2, "x"), "no message 2"),
        (kv.Edit(-3, "x"), "no message -3"),
        (kv.Edit(0, "x" * 300), "context is full"),
        (kv.Select(0, 1), "no version 1"),
        (kv.Sample("x", n=0), "n from 1"),
        (kv.Sample("x", n=10**9), "n from 1"),
        (kv.Sample("x", n=3, logit_bias=dict.fromkeys(range(quick.vocab_size), -1e40)), "every token"),
    ]:
        with pytest.raises(kv.InvalidRequest, match=cause):
            chat.ask(message)
    for message in (kv.Regenerate(), kv.Edit(0, "x"), kv.Sample("x", n=2)):
        with chat.stream(message):
            pass
    assert (chat.tree, chat.tokens) == before
    assert quick.stats().devices[0].conversations == 1


def test_a_rewind_keeps_or_forgets(quick):
    chat = quick.spawn()
    chat.generate("one", regex="abcd")
    chat.rewind(to=chat.spans[-1].body + 2, keep=True)
    chat.generate(regex="abXY")
    assert versions(chat, -1) == ["abcd", "abXY*"]
    chat.rewind(keep=True)
    assert (said(chat), versions(chat, 0)) == ([], ["one"])
    chat.select(0, 0)
    assert said(chat) == ["one", "abXY"]
    tree = chat.tree
    chat.rewind()
    assert chat.tree == []
    chat.redo()
    assert chat.tree == tree
    chat.prune()
    assert [(node.content, node.parent) for node in chat.tree] == [("one", None), ("abXY", tree[0].id)]


def test_a_fork_knows_its_parent_and_takes_the_path_alone(quick, tmp_path):
    chat = quick.spawn(name="trunk")
    chat.generate("one", regex="a")
    chat.regenerate(regex="b")
    twin = chat.fork(name="twin")
    assert twin.tree == [node for node in chat.tree if node.selected]
    twin.fork(to=3).save(tmp_path / "leaf.kva")
    lineages = [(each.parent, each.forked_at) for each in (chat, twin, quick.load(tmp_path / "leaf.kva"))]
    assert lineages == [(None, None), ("trunk", len(chat.tokens)), ("twin", 3)]


def test_drop_oldest_keeps_the_history_and_seldom_recomputes(quick):
    chat = quick.spawn("Rules", on_overflow="drop_oldest", regex="ok", max_tokens=4)
    usages = [chat.generate(f"Turn {n}").usage for n in range(40)]
    assert said(chat) == ["Rules", *(text for n in range(40) for text in (f"Turn {n}", "ok"))]
    assert len(chat.messages) < 30
    assert 0 < sum(usage.prompt_tokens - usage.cached_tokens > 30 for usage in usages) <= 7
    context = chat.tokens
    chat.edit(3, "Again")
    assert [message["content"] for message in chat.messages] == ["Rules", "Turn 0", "ok", "Again", "ok"]
    chat.select(3, 0)
    assert (chat.tokens, len(chat.history)) == (context, 81)


@pytest.mark.parametrize("template", [CHATML, DROPS_THINKING, SYSTEM_IN_USER], ids=["plain", "think", "fold"])
def test_any_order_of_verbs_leaves_a_tree_that_agrees_with_the_log(tmp_path, hashed, template):
    draw, file = random.Random(1), tmp_path / "chat.kva"
    with kv.start(write_tiny_model(tmp_path, chat_template=template), devices=["CPU"], max_context=160) as rt:
        chat = rt.spawn("Rules", on_overflow="drop_oldest", regex="[ab]</think>[cd]", temperature=1, seed=1)

        def index():
            return draw.randrange(max(0, len(chat.history) - 9), len(chat.history) or 1)

        def select():
            at = index()
            chat.select(at, draw.randrange(len(chat.alternatives(at)) or 1))

        verbs = [
            *[lambda: chat.generate(f"q{draw.random():.3f}", max_tokens=draw.choice([3, 20, 20]))] * 5,
            lambda: chat.append("note", role=draw.choice(["system", "user"])),
            lambda: chat.regenerate(max_tokens=20),
            lambda: chat.sample(n=2, max_tokens=3),
            lambda: chat.edit(index(), "new", max_tokens=20),
            lambda: chat.rewind(to=max(0, len(chat.tokens) - draw.randrange(30)), keep=draw.random() < 0.7),
            lambda: chat.redo(),
            select,
        ]
        for step in range(200):
            try:
                draw.choice(verbs)()
            except kv.InvalidRequest:
                continue
            history, tree = chat.history, chat.tree
            others = [i for i, message in enumerate(history) if message["role"] != "system"]
            dropped = others[: len(history) - len(chat.messages)]
            assert [message for i, message in enumerate(history) if i not in dropped] == chat.messages
            assert [node.content for node in tree if node.selected and node.role != "raw"] == said(chat)
            assert len({node.id for node in tree}) == len(tree)
            if step % 10 == 0:
                chat.save(file, kv=False)
                before, chat = chat, rt.load(file)
                assert (chat.tree, chat.tokens, chat.history) == (tree, before.tokens, history)


def test_a_long_path_is_walked_and_freed_without_recursion(quick):
    messages = [{"role": ("user", "assistant")[n % 2], "content": "a"} for n in range(3000)]
    with quick.spawn(messages=messages, on_overflow="drop_oldest") as chat:
        assert (chat.history, len(chat.tree)) == (messages, 3000)


def test_seeds_follow_from_the_name_and_the_place(tiny, hashed):
    def story(seed, name):
        with kv.start(tiny, devices=["CPU"], seed=seed) as rt:
            chat = rt.spawn(name=name, **WILD)
            replies = [chat.generate("one"), chat.regenerate(), *chat.sample("two", n=2)]
            for _ in range(2):
                with chat.fork() as twin:
                    replies.append(twin.generate("three"))
            return [(reply.seed, *reply.tokens) for reply in replies]

    first = story(7, "a")
    assert first == story(7, "a")
    assert len({*first, *story(8, "a"), *story(7, "b")}) == 18


@pytest.mark.parametrize("seeded", [{"seed": 5}, {"seed_key": "k"}])
@pytest.mark.parametrize("verb", ["regenerate", "edit", "sample"])
def test_a_version_that_is_stopped_and_continued_equals_an_unbroken_one(quick, tmp_path, seeded, verb):
    def version(count):
        # A reply that stops on an end token is whole, and is not continued.
        chat = quick.spawn(temperature=5.0, logit_bias={2: -1e9}, **seeded, **exactly(count))
        chat.generate("Hi", max_tokens=2)
        if verb == "sample":
            chat.sample("More", n=3)
            chat.select(-1, 2)
        else:
            chat.edit(0, "Hi") if verb == "edit" else chat.regenerate()
        return chat

    whole, stopped = version(9), version(3)
    stopped.generate()
    stopped.save(tmp_path / "stopped.kva")
    (loaded := quick.load(tmp_path / "stopped.kva")).generate()
    assert loaded.tokens[-9:] == whole.tokens[-9:]
    (other := version(3)).generate(seed=6, max_tokens=6)
    assert other.tokens[-6:] != whole.tokens[-6:]


def test_a_seed_that_the_caller_gave_is_used_but_does_not_make_versions_alike(quick):
    chat = quick.spawn(seed=5, **WILD)
    twin, first = chat.fork(), chat.generate("one")
    assert (first.seed, first.tokens) == (5, twin.generate("one").tokens)
    assert len({first.seed, chat.regenerate().seed, chat.regenerate().seed}) == 3
    assert chat.regenerate(seed=5).tokens == first.tokens
    assert [r.tokens for r in chat.sample("two", n=2)] == [r.tokens for r in twin.sample("two", n=2)]
