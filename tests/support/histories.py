"""Runs a state machine until its histories have shown every event that a test is about."""

import os
from collections import Counter

from hypothesis import Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test


def explore(machine, events, histories, steps):
    """`machine` is given a counter of events. The variable HISTORIES asks for more histories.

    Hypothesis also draws on the constants of whatever modules are loaded, so one seed can't
    promise an event.
    """
    seen, histories = Counter(), int(os.environ.get("HISTORIES", histories))
    how = settings(max_examples=histories, stateful_step_count=steps, phases=[Phase.generate])
    for number in range(10):
        run_state_machine_as_test(seed(number)(lambda: machine(seen)), settings=how)
        if set(+seen) >= events:
            return
    raise AssertionError(f"no history had {events - set(+seen)}")
