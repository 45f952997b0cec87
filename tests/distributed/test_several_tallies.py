"""Tallies on the same ranks never blend, and those that pair up rightly are never refused."""

import os
import warnings

import pytest
import torch.distributed as dist
from ranks import on_ranks

import truetally as tt
from truetally.distributed import topology


def new(run_dir=None, **options):
    return tt.Tally(run_dir, sinks=[], timeout=60, **options)


def on_two_lines(rank, folder):
    first = new()
    second = new()
    return first, second


def in_one_loop(rank, folder):
    return [new() for _ in range(2)]


def in_branches_by_rank(rank, folder):
    if rank == 0:
        return new(folder / "a"), new(folder / "b")
    return new(), new()


def one_in_branches(rank, folder):
    if rank == 0:
        first = new(folder / "a")
    if rank > 0:
        first = new()
    return first, new()


def with_a_folder_for_each_rank(rank, folder):
    return [new(folder / f"{name}{rank}") for name in "ab"]


def in_either_order_with_folders(rank, folder):
    made = {name: new(folder / name) for name in ("ab" if rank else "ba")}
    return made["a"], made["b"]


def in_either_order_on_two_lines(rank, folder):
    makers = [
        lambda: new(),
        lambda: new(),
    ]
    made = {index: makers[index]() for index in ((0, 1) if rank else (1, 0))}
    return made[0], made[1]


def among_one_ranks_own(rank, folder):
    before = new() if rank == 0 else None
    pair = [new() for _ in range(2)]
    after = new() if rank == 1 else None
    return *pair, before, after


def among_local_ones(rank, folder):
    made = [new(distributed=index != rank % 3) for index in range(3)]
    return *(made[index] for index in range(3) if index != rank % 3), made


def in_place_of_others(rank, folder):
    first = new()
    if rank == 0:
        first = new(folder / "a")
    second = new()
    if rank == 1:
        second = new(folder / "b")
    return first, second


def after_a_resume(rank, folder):
    with new() as earlier:
        saved = earlier.flush(0) is None or earlier.state_dict()
    pair = [new() for _ in range(2)]
    for tally in pair:
        tally.load_state_dict(saved)
    return pair


LAYOUTS = [
    on_two_lines,
    in_one_loop,
    in_branches_by_rank,
    one_in_branches,
    with_a_folder_for_each_rank,
    in_either_order_with_folders,
    in_either_order_on_two_lines,
    among_one_ranks_own,
    among_local_ones,
    in_place_of_others,
    after_a_resume,
]


def outcome(tally, value, flush=tt.Tally.flush):
    tally.mean("x", value)
    try:
        return flush(tally, 1)["x"]
    except tt.ExchangeError as error:
        assert tally.peek()["x"] == value
        return "refused" if "different" in str(error) else str(error)


def in_background(tally, step):
    return tally.flush_async(step).result()


def flush_both(rank, tallies, swapped, flush=tt.Tally.flush):
    order = (1, 0) if swapped and rank == 1 else (0, 1)
    found = {index: outcome(tallies[index], (1, 100)[index], flush) for index in order}
    return [found[0], found[1]]


@pytest.mark.parametrize(("world_size", "flat_at_most"), [(2, 32), (4, 1)])
def test_first_flushes_in_different_orders_are_refused_and_no_others(
    tmp_path, world_size, flat_at_most
):
    layouts = LAYOUTS if world_size == 2 else LAYOUTS[:3]

    def run(rank):
        topology.FLAT_AT_MOST = flat_at_most
        found = {}
        for layout in layouts:
            for swapped in (False, True):
                tallies = layout(rank, tmp_path / f"{layout.__name__}{swapped}")
                flush = in_background if layout is in_one_loop else tt.Tally.flush
                found[layout.__name__, swapped] = flush_both(rank, tallies, swapped, flush)
                del tallies
        return found

    expected = {
        (layout.__name__, swapped): ["refused"] * 2 if swapped else [1, 100]
        for layout in layouts
        for swapped in (False, True)
    }
    assert on_ranks(world_size, run) == [expected] * world_size


def test_tallies_that_come_and_go_or_that_one_rank_keeps_to_itself():
    def run(rank):
        pair, kept, found = dist.new_group([0, 1]), [], []
        for epoch in range(4):
            # One line makes them all, and the ranks let go of old ones at different times.
            made = [new() for _ in range(2 + (rank == epoch % 3))][-2:]
            kept += made if rank == 0 else ()
            found += flush_both(rank, made, swapped=False)
        groups = [[pair, None], [None, pair], [None]][rank]
        made = {group: new(group=group) for group in groups}
        return found + [outcome(made[group], 7) for group in (pair, None) if group in made]

    assert on_ranks(3, run) == [[1, 100] * 4 + [7] * count for count in (2, 2, 1)]


def test_tallies_that_are_made_only_when_needed_are_refused_once_that_shows(tmp_path):
    def run(rank):
        made = []
        for name in "ab" if rank else "ba":
            made.append(new(tmp_path / name))
            last = outcome(made[-1], 1)
        return last

    assert on_ranks(2, run) == ["refused"] * 2


def test_on_the_trainings_group_later_flushes_in_different_orders_are_refused_too():
    def run(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "nonesuch"
        warnings.filterwarnings("ignore", "gloo could not connect")
        tallies = on_two_lines(rank, None)
        return [flush_both(rank, tallies, swapped) for swapped in (False, True, False)]

    assert on_ranks(2, run) == [[[1, 100], ["refused"] * 2, [1, 100]]] * 2
