"""The one loop in which anything is timed against its rivals."""

from collage.runtime.timing import take_turns


def test_none_always_comes_first():
    order = []
    entrants = {name: lambda name=name: order.append(name) or len(order) for name in "abc"}
    assert take_turns(entrants, 3) == {"a": [1, 6, 8], "b": [2, 4, 9], "c": [3, 5, 7]}


def test_one_that_fails_or_is_sent_off_has_no_more_turns():
    entrants = {"fast": lambda: 1, "slow": lambda: 9, "broken": iter([2, None]).__next__}
    results = take_turns(entrants, 4, lambda times: [k for k in times if min(times[k]) < 5])
    assert results == {"fast": [1] * 4, "slow": [9], "broken": [2]}
