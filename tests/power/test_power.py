"""The file back end on a disk that forgets. PERDURE_SOAK=1 explores a hundred times as much."""

import itertools
import os
from collections import Counter

import pytest

from tests.power.explorer import Explorer
from tests.power.scenarios import agents, log, sessions, state, workflows

IS_SOAK = os.environ.get("PERDURE_SOAK") == "1"

# The least number of crash states for each scenario: over 10,000 in all, or a million in a soak.
SCENARIOS = {
    log.Appends: 2000,
    log.Due: 500,
    log.Rivals: 700,
    log.Tears: 1600,
    log.Rewrites: 900,
    sessions.Conversation: 1000,
    sessions.Erasure: 500,
    sessions.Import: 300,
    sessions.Repair: 500,
    agents.Refund: 500,
    state.Transfers: 600,
    workflows.Orders: 700,
    workflows.Pruning: 300,
}


@pytest.mark.timeout(0 if IS_SOAK else 600)
@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
def test_nothing_acknowledged_is_lost_and_nothing_is_done_twice(scenario):
    counts, chosen = Counter(), os.environ.get("PERDURE_SEED")
    for seed in [int(chosen)] if chosen else itertools.count():
        counts += Explorer(scenario(), seed).explore()
        if counts["crash states"] >= SCENARIOS[scenario] * (100 if IS_SOAK else 1):
            break
    print(f"{scenario.__name__}:", ", ".join(f"{n:,} {what}" for what, n in counts.items()))
