"""Random verbs and faults on the hash engine, each checked against a fresh run.

The state machine and the soak both drive this. Every choice comes from the `random.Random` passed in.
"""

import contextlib
from collections import Counter

import numpy as np
import pytest

import kvactors as kv
from kvactors.actors.mailbox import Envelope, Unload
from kvactors.actors.seeds import noise_seed, reply_number
from kvactors.sampling.sampler import Sampler
from tests.hash_engine import PAGE_BYTES, entry, fresh_logits, logits_after
from tests.helpers import logprobs

CONTEXT = 96
MAX_CHATS = 8
# So few likely tokens that conversations often share a prefix by chance.
OPTIONS = {"logit_bias": {40: 9.0, 41: 9.0}, "temperature": 1.0, "seed": 1, "ignore_eos": True}
FAULTS = ("inference", "nan", "copy", "rebuild", "sampling", "listener")


class Injector:
    """Arms faults, each of which happens once, after some more calls at its place."""

    def __init__(self, hashed):
        self.fired, self._armed = Counter(), {}
        hashed.hook = lambda label, rows: "nan" if self._due("nan") else self._fail("inference")
        hashed.copy_hook = lambda label: self._fail("copy")
        hashed.build_hook = lambda label: self._fail("rebuild")
        hashed.sample_hook = lambda: self._fail("sampling")

    def arm(self, random):
        place = random.choice(FAULTS)
        self._armed[place] = random.randrange(1 if place == "rebuild" else 6)

    def disarm(self):
        self._armed.clear()

    def on_event(self, event):
        self._fail("listener")

    def _due(self, place):
        if (left := self._armed.pop(place, None)) == 0:
            self.fired[place] += 1
        elif left:
            self._armed[place] = left - 1
        return left == 0

    def _fail(self, place):
        if self._due(place):
            raise RuntimeError(f"injected in {place}")


def start(model, injector, pages, host, disk, store=None):
    """Two workers, whose budgets are given in pages."""
    return kv.start(
        model,
        devices=["CPU", "CPU"],
        prefill_chunk=5,
        max_batch=8,
        max_restarts=10**6,
        kv_budget=pages * PAGE_BYTES,
        host_budget=2 * host * PAGE_BYTES,
        disk_budget=2 * disk * PAGE_BYTES,
        on_event=injector.on_event,
        store=store,
    )


def some_tokens(random):
    return [random.randint(40, 41) for _ in range(random.randint(1, 9))]


def raise_in_callback(_):
    raise SystemExit("injected in a callback")


class Client:
    """Some conversations, and the token log that each should have."""

    VERBS = (
        *("spawn", "generate_together", "say", "say_much", "say_beside_a_crowd", "feed", "score", "choose"),
        *("leave_stream", "cancel", "rewind", "rewind_into_header", "redo", "fork", "park", "move"),
        *("save_close_and_load", "regenerate", "edit", "sample", "select", "rewind_keeping", "prune"),
        *("close_and_open", "unload", "delete"),
        *("long_prompts", "undo_turns", "stale_rewind", "probe", "compact", "set_meta", "group"),
    )

    def __init__(self, rt, file):
        self.rt, self.file = rt, file
        self.logs, self.undone = {}, {}
        self.revisions = {}
        """For each name, every revision that was seen, with its log."""
        self.calls = 0
        self.seen = Counter()
        """How often each notable thing happened, to show that a run has reached it."""

    def check_logs(self):
        for chat, log in self.logs.items():
            assert chat.tokens == log
            assert chat.kv_length <= len(log)
            seen = self.revisions.setdefault(chat.name, {})
            assert seen.setdefault(chat.revision, log) == log
            assert chat.revision == max(seen)

    def close(self):
        for chat in list(self.logs):
            self._close(chat)

    def spawn(self, random):
        self.calls += 1
        system = random.choice([None, "is the"])
        chat = self.rt.spawn(
            system, on_overflow=random.choice(["drop_oldest", "drop_oldest", "error"]), **OPTIONS
        )
        self._adopt(chat, chat.tokens, random)

    def generate_together(self, random):
        asked = {self._pick(random): some_tokens(random) for _ in range(random.randint(1, 4))}
        counts = {chat: random.randint(1, 12) for chat in asked}
        pending = {chat: chat.submit(tokens=asked[chat], max_tokens=counts[chat]) for chat in asked}
        for chat, each in pending.items():
            if random.random() < 0.2:
                each.add_delta_callback(raise_in_callback)
                each.add_done_callback(raise_in_callback)
            with self._may_fail_sampling():
                assert len(each.result().tokens) == counts[chat]
                self._expect(chat, self.logs[chat] + asked[chat], each.result())

    def say(self, random, chat=None):
        """In text, with no room made first: the oldest turns are dropped, or the message is refused."""
        chat = chat or self._pick(random, room=0)
        text, before, home = " the and is"[: random.randint(1, 11)] * 2, self.logs[chat], chat.device
        with self._may_fail_sampling(), contextlib.suppress(kv.ContextOverflow):
            reply = chat.generate(text, max_tokens=random.randint(1, 12))
            prompt = chat.tokens[: -len(reply.tokens)]
            assert self.rt.decode(prompt).endswith(f"{text}<|im_end|>\n<|im_start|>assistant\n")
            self._expect(chat, prompt, reply)
            rewritten = prompt[: len(before)] != before
            self.seen.update(rewritten=rewritten, rewritten_and_moved=rewritten and chat.device != home)

    def say_much(self, random):
        """Enough turns to overflow the context, of which a drop frees half."""
        chat = self._pick(random, room=0)
        for _ in range(4):
            self.say(random, chat)

    def say_beside_a_crowd(self, random):
        """Its device is kept busy, so that placement may take it elsewhere."""
        chat = self._pick(random, room=0)
        crowd = [self.rt.spawn(device=chat.device, **OPTIONS) for _ in range(4)]
        for each in crowd:
            each.submit(tokens=[40], max_tokens=CONTEXT // 2)
        self.calls += 3 * len(crowd) + 1
        for _ in range(2):
            self.say(random, chat)
        for each in crowd:
            each.close()

    def long_prompts(self, random):
        """Together they need several times the tight budget, and each must finish."""
        prompts = [[random.randint(40, 41) for _ in range(CONTEXT - 8)] for _ in range(5)]
        chats = [self.rt.spawn(temporary=True, **OPTIONS) for _ in prompts]
        self.calls += 3 * len(chats)
        pending = [
            c.submit(tokens=own, max_tokens=6).then_close() for c, own in zip(chats, prompts, strict=True)
        ]
        for chat, prompt, each in zip(chats, prompts, pending, strict=True):
            with self._may_fail_sampling():
                assert len(each.result(120).tokens) == 6
                self._check_draws(chat, prompt, each.result())
                self.seen["long"] += 1
            chat.close()

    def undo_turns(self, random):
        """Turns that may overflow the context are rewound in one go."""
        chat = self._pick(random, room=0)
        self.say(random, chat)  # It mends what a cut has left half written.
        before, history, messages = self.logs[chat], chat.history, chat.messages
        if not chat.spans or chat.spans[-1].role != "assistant":
            return
        for _ in range(3):
            self.say(random, chat)
        after, overflowed = self.logs[chat], chat.messages[: len(messages)] != messages
        chat.rewind(turns=(len(chat.history) - len(history)) // 2)
        assert (chat.history, chat.messages) == (history, messages)
        self.logs[chat], self.undone[chat] = before, [after]
        self.seen["undid overflow"] += overflowed

    def stale_rewind(self, random):
        """A revision from before a change is refused, and the present one taken, also after a reopening."""
        chat = self._pick(random)
        stale, tokens = chat.revision, some_tokens(random)
        with self._may_fail_sampling():
            self._expect(chat, self.logs[chat] + tokens, chat.generate(tokens=tokens, max_tokens=2))
        present = chat.revision
        if chat.name in self.rt.stored():
            chat.close()
            chat = self._reopen(chat)
            self.seen["stale"] += 1
        with pytest.raises(kv.InvalidRequest, match="has changed"):
            chat.ask(kv.Rewind(to=0, revision=stale))
        chat.ask(kv.Rewind(to=len(self.logs[chat]), revision=present))
        self.undone[chat] = [self.logs[chat]]

    def probe(self, random):
        chat = self._pick(random, room=40)
        before = chat.tree, chat.revision, chat.can_redo
        with self._may_fail_sampling(), chat.fork(temporary=True) as twin:
            probe, reply = chat.probe("E", ["E", "FE"]), twin.choose("E", ["F"])
            prompt = twin.tokens[: -len(reply.tokens)]
            assert probe.logprobs == pytest.approx(
                {c: self._score(prompt, self.rt.encode(c)) for c in ("E", "FE")}
            )
            self.seen["probed"] += 1
        assert (chat.tree, chat.revision, chat.can_redo) == before

    def compact(self, random):
        chat = self._pick(random, room=0)
        self.say(random, chat)
        history, summary, keep = chat.history, random.choice([None, "E"]), random.randint(0, 1)
        with self._may_fail_sampling(), contextlib.suppress(kv.ContextOverflow):
            if chat.compact(summary, keep_turns=keep).usage.dropped_messages:
                self.seen["compacted"] += 1
                self.logs[chat], self.undone[chat] = chat.tokens, []
        assert chat.history == history

    def set_meta(self, random):
        chat, value = self._pick(random, room=0), random.random()
        chat.set_meta(value=value)
        assert chat.meta == {"value": value}

    def group(self, random):
        """A fork repeats what its original draws, and a rewind to the mark takes the original back."""
        chats = list(dict.fromkeys(self._pick(random, room=48) for _ in range(3)))
        town = self.rt.group(chats)
        before = [list(chat._actor.log.without_half_header().tokens) for chat in chats]
        mark = town.mark()
        with town.fork(f"world {self.calls}") as twin, self._may_fail_sampling():
            for world in (town, twin):
                world.append("E")
                world.generate(max_tokens=4, seed=None, seed_key="E")
            assert [chat.tokens for chat in town] == [chat.tokens for chat in twin]
            assert set(town.diff(twin).values()) == {None}
            self.seen["paired"] += 1
        twin.delete()
        town.rewind(mark)
        for chat, log in zip(chats, before, strict=True):
            self.logs[chat], self.undone[chat] = log, []

    def feed(self, random):
        chat, tokens = self._pick(random), some_tokens(random)
        with self._may_fail_sampling():
            logits = chat.feed(tokens)
            self.logs[chat], self.undone[chat] = self.logs[chat] + tokens, []
            np.testing.assert_array_equal(logits, fresh_logits(self.logs[chat], self.rt.vocab_size))

    def score(self, random):
        chat = self._pick(random)
        # Only after bare ids: half a header is raw too, but `score` completes it first.
        if self.logs[chat] and (last := chat.spans[-1]).role == "raw" and last.body < last.end:
            with self._may_fail_sampling():
                assert chat.score("EF") == pytest.approx(self._score(self.logs[chat], self.rt.encode("EF")))
                assert chat.score_tokens("EF")[0].logprob == pytest.approx(chat.score("E"))

    def choose(self, random):
        chat, choices = self._pick(random, room=40), ["E", "F", "EF", "FFE"]
        with self._may_fail_sampling():
            reply = chat.choose("E", choices)
            prompt = chat.tokens[: -len(reply.tokens)]
            scores = np.array([self._score(prompt, self.rt.encode(f"{c}<|im_end|>")) for c in choices])
            assert list(reply.probabilities.values()) == pytest.approx(np.exp(logprobs(scores)), abs=1e-4)
            self.logs[chat], self.undone[chat] = prompt + reply.tokens, []

    def leave_stream(self, random):
        chat, tokens = self._pick(random), some_tokens(random)
        read = random.randint(0, 3)
        with self._may_fail_sampling():
            with chat.stream(tokens=tokens, max_tokens=8) as turn:
                for _ in range(read):
                    next(turn, None)
            self._expect(chat, self.logs[chat] + tokens, turn.reply)

    def cancel(self, random):
        chat, tokens = self._pick(random), some_tokens(random)
        pending = chat.submit(tokens=tokens, max_tokens=12)
        pending.add_delta_callback(lambda _: pending.cancel()) if random.randint(0, 1) else pending.cancel()
        with self._may_fail_sampling():
            self._expect(chat, self.logs[chat] + tokens, pending.result())

    def rewind(self, random):
        chat = self._pick(random, room=0)
        self._cut(chat, random.randint(0, 99) % (len(self.logs[chat]) + 1))

    def rewind_into_header(self, random):
        chat, which = self._pick(random, room=0), random.randint(0, 99)
        if inside := [at for span in chat.spans for at in range(span.start + 1, span.body + 1)]:
            self._cut(chat, inside[which % len(inside)])
            self.seen["header"] += 1
        else:
            self.calls -= 1

    def redo(self, random):
        if self.undone[chat := self._pick(random, room=0)]:
            chat.redo()
            self.logs[chat] = self.undone[chat].pop()
        else:
            self.calls -= 1

    def regenerate(self, random):
        chat, count = self._pick(random, room=0), random.randint(1, 8)
        if not chat.spans or chat.spans[-1].role != "assistant":
            return self.say(random, chat)
        with self._losing_nothing(chat, "regenerated"):
            reply = chat.regenerate(max_tokens=count)
            self._expect(chat, chat.tokens[: -len(reply.tokens)], reply)
        return None

    def edit(self, random):
        chat, which = self._pick(random, room=0), random.randint(0, 99)
        if not chat.history:
            return self.say(random, chat)
        index = which % len(chat.history)
        with self._losing_nothing(chat, "edited"):
            if reply := chat.edit(index, " of", max_tokens=3):
                self._expect(chat, chat.tokens[: -len(reply.tokens)], reply)
            self.logs[chat], self.undone[chat] = chat.tokens, []
            assert (chat.history[index]["content"], len(chat.history)) == (" of", index + 1 + bool(reply))
        return None

    def sample(self, random):
        chat, count = self._pick(random, room=40), random.randint(1, 4)
        with self._may_fail_sampling():
            replies = chat.sample(" to", n=count, max_tokens=5)
            prompt = chat.tokens[: -len(replies[0].tokens)]
            for reply in reversed(replies):
                self._expect(chat, prompt, reply)
            end = self.rt.encode("<|im_end|>")  # A message's content does not include its end token.
            said = [r.tokens[:-1] if r.tokens[-1:] == end else r.tokens for r in replies]
            assert [list(node.tokens) for node in chat.alternatives(-1)] == said

    def select(self, random):
        chat, which = self._pick(random, room=0), random.randint(0, 99)
        if all(node.selected for node in chat.tree):
            self._cut(chat, len(self.logs[chat]) // 2, keep=True)
        places = range(len(chat.history) + 1)
        others = [(i, n, v.id) for i in places for n, v in enumerate(chat.alternatives(i)) if not v.selected]
        if not others:
            return self.sample(random)
        index, number, wanted = others[which % len(others)]
        with self._losing_nothing(chat, "selected"):
            chat.select(index, number)
            self.logs[chat], self.undone[chat] = chat.tokens, []
            assert wanted in [node.id for node in chat.tree if node.selected]
        return None

    def rewind_keeping(self, random):
        chat = self._pick(random, room=0)
        with self._losing_nothing(chat, "kept"):
            self._cut(chat, random.randint(0, 99) % (len(self.logs[chat]) + 1), keep=True)

    def prune(self, random):
        chat = self._pick(random, room=0)
        path = [node for node in chat.tree if node.selected]
        chat.prune()
        self.undone[chat] = []
        assert chat.tree == path

    def fork(self, random):
        chat = self._pick(random, room=0)
        keep = min(random.randint(0, 99), len(self.logs[chat]))
        self._adopt(chat.fork(to=keep), self.logs[chat][:keep], random)

    def park(self, random):
        self._pick(random, room=0).park()

    def move(self, random):
        self._pick(random, room=0).move(random.choice(self.rt.devices))

    def save_close_and_load(self, random):
        chat = self._pick(random, room=0)
        log, tree = self.logs[chat], chat.tree
        chat.save(self.file, kv=bool(random.randint(0, 1)))
        self._close(chat)
        self.calls += 1
        self._adopt(loaded := self.rt.load(self.file), log, random)
        assert loaded.tree == tree

    def close_and_open(self, random):
        chat = self._pick(random, room=0)
        if chat.name in self.rt.stored():
            chat.close()
            self._reopen(chat)

    def unload(self, random):
        chat = self._pick(random, room=0)
        if chat.name in self.rt.stored():
            chat._actor.mailbox.post(unloading := Envelope(Unload()), waits=True)
            unloading.outcome.result()
            self.seen["unloaded"] += 1

    def delete(self, random):
        chat = self._pick(random, room=0)
        chat.delete()
        assert chat.name not in self.rt.stored()
        del self.logs[chat], self.undone[chat]
        self.spawn(random)

    def restart(self, start):
        self.rt.close()
        self.rt = start()
        for chat in list(self.logs):
            self._reopen(chat)
        self.seen["restarted"] += 1

    def _reopen(self, closed):
        chat = self.rt.open(closed.name)
        assert (chat.tree, chat.options, chat.parent) == (closed.tree, closed.options, closed.parent)
        assert (chat.meta, chat.revision) == (closed.meta, closed.revision)
        self.logs[chat], self.undone[chat] = self.logs.pop(closed), []
        del self.undone[closed]
        return chat

    def _pick(self, random, room=24):
        """A conversation with room for that many more tokens."""
        self.calls += 1
        chat = list(self.logs)[random.randint(0, 99) % len(self.logs)]
        if len(self.logs[chat]) + room > CONTEXT:
            self._cut(chat, 20)
            self.calls += 1
        return chat

    def _adopt(self, chat, log, random):
        which = random.randint(0, 99)
        if len(self.logs) == MAX_CHATS:
            self._close(list(self.logs)[which % MAX_CHATS])
        self.logs[chat], self.undone[chat] = log, []

    def _close(self, chat):
        self.calls += 1
        chat.close()
        del self.logs[chat], self.undone[chat]

    def _cut(self, chat, length, keep=False):
        chat.rewind(to=length, keep=keep)
        self.undone[chat] = [*self.undone[chat][-20:], self.logs[chat]]
        self.logs[chat] = self.logs[chat][:length]

    def _expect(self, chat, prompt, reply):
        self._check_draws(chat, prompt, reply)
        if reply.tokens:
            self.logs[chat], self.undone[chat] = prompt + reply.tokens, []

    def _check_draws(self, chat, prompt, reply):
        history = chat._actor.history
        seed, last = noise_seed(reply.seed or 0, reply_number(history)), history.head and history.head.entry
        sampler, cache = Sampler(chat.options.merge({"seed": seed}), prompt, 0), []
        for at, token in enumerate(prompt + reply.tokens):
            if at >= len(prompt):
                position = at - last.body - last.given
                assert token == sampler.draw(logits_after(cache[-1], self.rt.vocab_size), position)
            cache.append(entry(cache, token))

    def _score(self, prompt, tokens):
        rows = (fresh_logits(prompt + tokens[:at], self.rt.vocab_size) for at in range(len(tokens)))
        return sum(float(logprobs(row)[token]) for row, token in zip(rows, tokens, strict=True))

    @contextlib.contextmanager
    def _losing_nothing(self, chat, what):
        before = {node.id for node in chat.tree}
        with self._may_fail_sampling(), contextlib.suppress(kv.ContextOverflow):
            yield
            self.seen[what] += 1
        assert before <= {node.id for node in chat.tree}

    @contextlib.contextmanager
    def _may_fail_sampling(self):
        """The one injected fault that a caller sees. It must leave the log as it was."""
        try:
            yield
        except kv.KvActorsError as error:
            if "injected in sampling" not in str(error):
                raise
            self.seen["failed"] += 1
