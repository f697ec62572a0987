"""Any order of verbs and faults, also on devices so small that blocks are always parked and dropped."""

import logging
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from kvactors.models import load_model
from tests import exercise, soak
from tests.hash_engine import assert_balanced

randoms = st.randoms(use_true_random=False)
QUICK = settings(
    max_examples=10, stateful_step_count=50, deadline=None, derandomize=True, database=None,
    suppress_health_check=list(HealthCheck),
)  # fmt: skip


@pytest.mark.parametrize("budgets", [(500, 0, 0), (24, 6, 9)], ids=["roomy", "tight"])
def test_every_reply_equals_a_fresh_run(tiny, hashed, tmp_path, caplog, budgets):
    caplog.set_level(logging.CRITICAL, "kvactors")
    model, injector, seen = (
        load_model(tiny, max_context=exercise.CONTEXT),
        exercise.Injector(hashed),
        Counter(),
    )

    class Conversations(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            injector.disarm()
            self.rt = exercise.start(model, injector, *budgets)
            self.client = exercise.Client(self.rt, tmp_path / "chat.kva")

        def teardown(self):
            seen.update(self.client.seen)
            self.rt.close()

        @initialize(random=randoms)
        def begin(self, random):
            self.client.spawn(random)

        @rule(
            verb=st.sampled_from(exercise.Client.VERBS),
            fault=st.sampled_from([False, False, True]),
            random=randoms,
        )
        def act(self, verb, fault, random):
            if fault:
                injector.arm(random)
            getattr(self.client, verb)(random)

        @invariant()
        def logs_agree_and_blocks_balance(self):
            assert_balanced(self.rt)
            self.client.check_logs()

    run_state_machine_as_test(Conversations, settings=QUICK)
    assert set(injector.fired) == set(exercise.FAULTS)
    assert all(
        seen[what] for what in ("rewritten", "header", "failed", "regenerated", "edited", "selected")
    ), seen


def test_a_short_soak(tiny, hashed, tmp_path, caplog):
    caplog.set_level(logging.CRITICAL, "kvactors")
    assert soak.run(tiny, hashed, tmp_path, calls=400, rounds=2)["calls"] >= 400
