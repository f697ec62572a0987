"""Any sequence of verbs, on devices so small that blocks are always being parked and dropped."""

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import kvactors as kv
from kvactors.models import load_model
from kvactors.sampling.sampler import Sampler
from tests.hash_engine import PAGE_BYTES, assert_balanced, fresh_logits

which = st.integers(0, 99)
# So few different tokens that conversations often share a prefix by chance.
some_tokens = st.lists(st.integers(40, 41), min_size=1, max_size=9)
FEW = {"logit_bias": {40: 9.0, 41: 9.0}, "temperature": 1.0, "seed": 1, "ignore_eos": True}


@pytest.mark.parametrize(("pages", "host", "disk"), [(500, 0, 0), (16, 4, 6)])
def test_every_reply_equals_a_fresh_run(tiny, hashed, tmp_path, pages, host, disk):
    model = load_model(tiny)

    class Conversations(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            hashed.hook = lambda label, rows: None
            budgets = {
                "kv_budget": pages * PAGE_BYTES,
                "host_budget": 2 * host * PAGE_BYTES,
                "disk_budget": 2 * disk * PAGE_BYTES,
            }
            self.rt = kv.start(model, devices=["CPU", "CPU"], prefill_chunk=5, max_restarts=999, **budgets)
            self.logs, self.undone = {}, {}

        def teardown(self):
            self.rt.close()

        def pick(self, index):
            chat = list(self.logs)[index % len(self.logs)]
            if len(self.logs[chat]) > 40:
                self.cut(chat, 20)
            return chat

        def cut(self, chat, keep):
            chat.rewind(to=keep)
            self.undone[chat] = [*self.undone.get(chat, []), self.logs[chat]]
            self.logs[chat] = self.logs[chat][:keep]

        def expect(self, chat, tokens, reply):
            log = self.logs[chat] + tokens
            sampler = Sampler(chat.options, log, 0)
            for token in reply.tokens:
                assert token == sampler.draw(fresh_logits(log, model.vocab_size), len(log))
                log.append(token)
            if reply.tokens:
                self.logs[chat], self.undone[chat] = log, []

        @initialize()
        def begin(self):
            self.spawn()

        @rule()
        def spawn(self):
            self.logs[self.rt.spawn(**FEW)] = []

        @rule(work=st.lists(st.tuples(which, some_tokens, st.integers(1, 12)), min_size=1, max_size=4))
        def generate_together(self, work):
            asked = {self.pick(index): (tokens, count) for index, tokens, count in work}
            pending = {
                chat: chat.submit(tokens=tokens, max_tokens=count) for chat, (tokens, count) in asked.items()
            }
            for chat, (tokens, count) in asked.items():
                assert len(pending[chat].result().tokens) == count
                self.expect(chat, tokens, pending[chat].result())

        @rule(index=which, tokens=some_tokens)
        def feed(self, index, tokens):
            chat = self.pick(index)
            self.logs[chat], self.undone[chat] = self.logs[chat] + tokens, []
            np.testing.assert_array_equal(chat.feed(tokens), fresh_logits(self.logs[chat], model.vocab_size))

        @rule(index=which, tokens=some_tokens, read=st.integers(0, 3))
        def cancel(self, index, tokens, read):
            chat = self.pick(index)
            with chat.stream(tokens=tokens, max_tokens=8) as turn:
                for _ in range(read):
                    next(turn, None)
            self.expect(chat, tokens, turn.reply)

        @rule(index=which, keep=which)
        def rewind(self, index, keep):
            chat = self.pick(index)
            self.cut(chat, keep % (len(self.logs[chat]) + 1))

        @rule(index=which)
        def redo(self, index):
            if self.undone.get(chat := self.pick(index)):
                chat.redo()
                self.logs[chat] = self.undone[chat].pop()

        @rule(index=which, keep=which)
        def fork(self, index, keep):
            chat = self.pick(index)
            keep = min(keep, len(self.logs[chat]))
            self.logs[chat.fork(to=keep)] = self.logs[chat][:keep]

        @rule(index=which)
        def park(self, index):
            self.pick(index).park()

        @rule(index=which, device=st.sampled_from(["CPU", "CPU#2"]))
        def move(self, index, device):
            self.pick(index).move(device)

        @rule(index=which, with_kv=st.booleans())
        def save_close_and_load(self, index, with_kv):
            chat = self.pick(index)
            chat.save(tmp_path / "chat.kva", kv=with_kv)
            chat.close()
            self.logs[self.rt.load(tmp_path / "chat.kva")] = self.logs.pop(chat)

        @rule(after=st.integers(0, 5))
        def crash(self, after):
            countdown = iter(range(after, -(10**9), -1))
            hashed.hook = lambda label, rows: next(countdown) or 1 / 0

        @invariant()
        def logs_agree_and_blocks_balance(self):
            assert_balanced(self.rt)
            for chat, log in self.logs.items():
                assert chat.tokens == log
                assert chat.kv_length <= len(log)

    quick = settings(
        max_examples=40, stateful_step_count=50, deadline=None, derandomize=True, database=None,
        suppress_health_check=list(HealthCheck),
    )  # fmt: skip
    run_state_machine_as_test(Conversations, settings=quick)
