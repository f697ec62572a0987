"""Any order of verbs and faults, also on devices so small that blocks are always parked and dropped."""

import logging
import tempfile
from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from kvactors.models import load_model
from tests import exercise, soak
from tests.hash_engine import assert_balanced, install_hash_engine

# Hypothesis draws only each verb's seed: how many choices a verb makes depends on when a fault fires.
randoms = st.randoms(use_true_random=True)
QUICK = settings(
    max_examples=12, stateful_step_count=50, deadline=None, derandomize=True, database=None,
    suppress_health_check=list(HealthCheck), phases=[Phase.generate],  # Timing makes shrinking futile.
)  # fmt: skip


@pytest.mark.parametrize(
    ("budgets", "stored", "hybrid"),
    [((500, 0, 0), False, False), ((24, 6, 9), True, False), ((48, 12, 18), True, True)],
    ids=["roomy", "tight and stored", "a hybrid, tight and stored"],
)
def test_every_reply_equals_a_fresh_run(tiny, monkeypatch, tmp_path, caplog, budgets, stored, hybrid):
    hashed = install_hash_engine(monkeypatch, **{"recurrent": True, "window": 9} if hybrid else {})
    caplog.set_level(logging.CRITICAL, "kvactors")
    model, injector, seen = (
        load_model(tiny, max_context=exercise.CONTEXT),
        exercise.Injector(hashed),
        Counter(),
    )

    class Conversations(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.store = tempfile.mkdtemp(dir=tmp_path) if stored else None
            self.client = exercise.Client(self.start(), tmp_path / "chat.kva")

        def start(self):
            injector.disarm()
            return exercise.start(model, injector, *budgets, self.store)

        def teardown(self):
            seen.update(self.client.seen)
            self.client.rt.close()

        @initialize(random=randoms)
        def begin(self, random):
            self.client.spawn(random)

        @rule(
            fault=st.sampled_from([False, False, True]),
            random=randoms,
        )
        def act(self, fault, random):
            verb = random.choice(
                [*exercise.Client.VERBS, *["restart"] * stored]
            )  # Evenly, so that all are reached.
            if fault:
                injector.arm(random)
            getattr(self.client, verb)(self.start if verb == "restart" else random)

        @invariant()
        def logs_agree_and_blocks_balance(self):
            assert_balanced(self.client.rt)
            self.client.check_logs()

    run_state_machine_as_test(Conversations, settings=QUICK)
    assert set(injector.fired) == set(exercise.FAULTS)
    reached = ["rewritten", "header", "failed", "regenerated", "edited", "selected", "long", "undid overflow"]
    reached += ["probed", "compacted", "paired", *["restarted", "unloaded", "stale"] * stored]
    assert [what for what in reached if not seen[what]] == []


def test_a_short_soak(tiny, hashed, tmp_path, caplog):
    caplog.set_level(logging.CRITICAL, "kvactors")
    assert soak.run(tiny, hashed, tmp_path, calls=400, rounds=2)["calls"] >= 400
