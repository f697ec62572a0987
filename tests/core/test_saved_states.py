"""Which saved states of recurrent state are kept, and their packed form."""

import numpy as np
import pytest

from kvactors.kvcache.saved_states import INTERVAL, MIN_KEPT, SavedState, SlotCopy, without_one

SIZE = 8


def at(*lengths):
    return [SavedState(length, np.full(SIZE, length % 251, np.uint8)) for length in lengths]


def lengths(saved_states):
    return [each.length for each in saved_states]


def test_thinning_keeps_the_last_turn_and_spreads_the_rest_towards_the_end():
    kept = at(*range(INTERVAL, 7000, INTERVAL), 7001, 7020, *range(28 * INTERVAL, 8000, INTERVAL))
    while len(kept) > 7:
        kept = without_one(kept, 8000)
    assert {7001, 7020} < set(lengths(kept))
    for cut in range(0, 8000, 50):
        assert cut - max(each for each in [0, *lengths(kept)] if each <= cut) <= INTERVAL + 2 * (8000 - cut)


def test_those_past_a_rewind_go_first_and_the_one_that_it_needs_goes_last():
    kept = at(10, 200, 201, 300)
    assert lengths(kept := without_one(kept, 201)) == [10, 200, 201]
    assert lengths(without_one(without_one(kept, 201), 201)) == [201]


@pytest.mark.parametrize(("state_size", "kept"), [(SIZE, MIN_KEPT), (6 * SIZE, 6), (99 * SIZE, 9)])
def test_a_copy_takes_along_as_many_as_weigh_what_its_state_does(state_size, kept):
    logits, state = np.arange(5, dtype=np.float32), np.ones(state_size, np.uint8)
    copy = SlotCopy([0] * 100, state, at(*range(10, 101, 10)), logits).thinned()
    back = SlotCopy.unpack(copy.tokens, copy.pack(), state_size, SIZE)
    assert len(back.saved_states) == kept
    assert [each.data.tolist() for each in back.saved_states] == [
        [n] * SIZE for n in lengths(copy.saved_states)
    ]
    assert (back.state.tolist(), back.logits.tolist()) == (state.tolist(), logits.tolist())


def test_bare_state_unpacks_and_what_does_not_fit_is_refused():
    tokens, state = [0] * 30, np.ones(16, np.uint8)
    assert SlotCopy.unpack(tokens, state, 16, SIZE)[2:] == ([], None)
    whole = SlotCopy(tokens, state, at(10, 20), None).pack()
    disordered, late = (SlotCopy(tokens, state, at(*each), None).pack() for each in ((20, 10), (10, 31)))
    for data in whole[:9], whole[:18], whole[:-1], np.append(whole, np.uint8(0)), disordered, late:
        assert SlotCopy.unpack(tokens, data, 16, SIZE) is None
