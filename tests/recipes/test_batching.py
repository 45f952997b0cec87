import random

import pytest

from truetally.recipes.batching import Schedule, batch_by_tokens


@pytest.mark.parametrize("max_examples", [None, 1, 3])
def test_batches_hold_each_example_once_within_the_limits(max_examples):
    lengths = random.Random(0).choices(range(1, 60), k=300)
    batches = batch_by_tokens(range(300), lengths, 50, max_examples)

    assert sorted(index for batch in batches for index in batch) == list(range(300))
    for batch in batches:
        assert len(batch) == 1 or len(batch) * max(lengths[index] for index in batch) <= 50
        assert len(batch) <= (max_examples or 50)


@pytest.mark.parametrize(("count", "world_size"), [(7, 3), (6, 3), (1, 4), (5, 1)])
def test_an_epoch_deals_each_batch_once_and_dummies_only_at_its_end(count, world_size):
    schedule = Schedule([[index] for index in range(count)], world_size, seed=1)
    updates = range(schedule.updates_per_epoch + 1, 2 * schedule.updates_per_epoch + 1)
    turns = [schedule.turn(update, rank) for update in updates for rank in range(world_size)]

    assert sorted(turn.examples[0] for turn in turns if not turn.is_dummy) == list(range(count))
    assert [turn.is_dummy for turn in turns] == [False] * count + [True] * (-count % world_size)
    assert {turn.epoch for turn in turns} == {2}
    assert [turn.ends_epoch for turn in turns].index(True) == len(turns) - world_size


def test_the_order_depends_on_seed_and_epoch_alone():
    def order(schedule, epoch):
        return [schedule.turn(20 * epoch + update, 0).examples for update in range(1, 21)]

    batches = [[index] for index in range(20)]
    used = Schedule(batches, 1, seed=1)
    first, second = order(used, 0), order(used, 1)

    assert order(Schedule(batches, 1, seed=1), 1) == second != first
    assert order(Schedule(batches, 1, seed=2), 0) != first
