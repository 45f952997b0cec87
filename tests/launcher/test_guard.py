"""The guard comes late under the launcher, and still finds the scorecard's mistakes."""

from scorecard.guard.launched import outcomes

# Each takes something of the launcher's: a guard with no step, a load from before it, the knowledge
# of what is validation, and a loader that both have wrapped.
KINDS = ["no-step", "nothing-loaded", "leaked-rows", "same-order"]


def test_mistakes_are_found_and_their_twins_are_spared():
    assert outcomes(KINDS) == {kind: (True, []) for kind in KINDS}
