"""The race, on made-up times."""

from collections import Counter
from itertools import count

from sparsemesh.tools.tune.race import HOST, LEAST_ROUNDS, MARGINS, race


def run(speeds, holder=None, clock=lambda turn: 1, fails_on=None):
    turns, ticks = Counter(), count()

    def run_round(names):
        turns.update(names)
        slowdown = clock(next(ticks))
        alive = [name for name in names if turns[name] != (fails_on or {}).get(name)]
        return {name: {kind: ms * slowdown for kind, ms in speeds[name].items()} for name in alive}

    return race(list(speeds), run_round, holder), turns


def even(**speeds):
    return {name: {"even": ms} for name, ms in speeds.items()}


def test_the_slow_leave_early_and_the_close_run_to_the_end():
    finish, turns = run(even(slow=3, near=1.02, best=1))
    assert (finish.winner, finish.times["slow"]) == ("best", {"even": 3})
    assert turns == {"slow": 1, "near": len(MARGINS), "best": len(MARGINS)}
    assert run(even(alone=1))[1] == {"alone": LEAST_ROUNDS}


def test_every_kind_of_input_counts():
    assert run({"fragile": {"even": 1, "skewed": 2}, "sturdy": {"even": 1.2, "skewed": 1.2}})[0].winner == "sturdy"


def test_the_host_counts_where_the_gpu_would_wait_for_it_and_its_noise_does_not():
    def finish(device, host):
        return run({"quick": {"even": device, HOST: host}, "cheap": {"even": 1.05 * device, HOST: 0.1}})[0]

    assert finish(0.04, 1.4) == ("cheap", {"quick": {"even": 0.04}, "cheap": {"even": 1.05 * 0.04}})
    assert finish(2, 1.4).winner == finish(0.04, 0.13).winner == "quick"


def test_the_neighbours_config_wins_only_a_tie():
    assert run(even(old=1.01, new=1), holder="old")[0].winner == "old"
    assert run(even(old=1.02, new=1), holder="old")[0].winner == "new"


def test_a_drifting_clock_changes_nothing():
    assert run(even(near=1.02, best=1), clock=lambda turn: 1 + turn)[0].winner == "best"


def test_if_the_leader_fails_late_the_others_run_again():
    assert run(even(slow=3, slower=4, near=1.01, best=1), fails_on={"best": 2, "near": 3})[0].winner == "slow"
    assert run(even(only=1), fails_on={"only": 1})[0] is None


def test_one_hiccup_does_not_put_the_best_out():
    rounds = count()

    def run_round(names):
        speeds = even(near=1.05, best=1 if next(rounds) else 1.6)
        return {name: speeds[name] for name in names}

    assert race(["near", "best"], run_round, None).winner == "best"
