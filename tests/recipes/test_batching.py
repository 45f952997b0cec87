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

    assert sorted(turn.batches[0][0] for turn in turns if not turn.is_dummy) == list(range(count))
    assert [turn.is_dummy for turn in turns] == [False] * count + [True] * (-count % world_size)
    assert {turn.epoch for turn in turns} == {2}
    assert [turn.ends_epoch for turn in turns].index(True) == len(turns) - world_size


def test_the_order_depends_on_seed_and_epoch_alone():
    def order(schedule, epoch):
        return [schedule.turn(20 * epoch + update, 0).batches for update in range(1, 21)]

    batches = [[index] for index in range(20)]
    used = Schedule(batches, 1, seed=1)
    first, second = order(used, 0), order(used, 1)

    assert order(Schedule(batches, 1, seed=1), 1) == second != first
    assert order(Schedule(batches, 1, seed=2), 0) != first


@pytest.mark.parametrize("seed", range(20))
def test_a_schedule_taken_over_by_other_ranks_still_deals_each_batch_once_an_epoch(seed):
    rng = random.Random(seed)
    batches = [[index] for index in range(rng.randint(1, 30))]
    dealt, place = {}, None
    for _ in range(4):
        ranks, update_freq = rng.randint(1, 4), rng.randint(1, 3)
        schedule = Schedule(batches, ranks, 1, update_freq, place)
        first = place.update + 1 if place else 1
        last = first + rng.randint(0, 9)
        for update in range(first, last + 1):
            turns = [schedule.turn(update, rank) for rank in range(ranks)]
            taken = [batch for turn in turns if not turn.is_dummy for batch in turn.batches]
            assert sorted(taken) == sorted(turns[0].everyones_batches)
            assert all(len(turn.batches) <= update_freq for turn in turns)
            assert turns[0].ends_epoch == (update == schedule.end_of(turns[0].epoch))
            dealt.setdefault(turns[0].epoch, []).extend(taken)
        place = schedule.place_after(last)

    assert all(sorted(dealt[epoch]) == batches for epoch in range(1, place.epoch))
    assert len(dealt.get(place.epoch, [])) == place.batches
