"""Which ranks are named as slow, from given figures."""

import numpy as np

from megatron_ext.faults.stragglers import RankReport, Stragglers


def reports(layers=(1, 1, 1, 1, 1, 1), update=(1, 1, 1, 1, 1, 1), waits=(0, 0, 0, 0, 0, 0)):
    """Of six ranks over ten steps of a second. An update is too short to matter until it is three times as slow."""
    layers, update, ones = np.array(layers, float), np.array(update, float), np.ones(6)
    return RankReport(ones, ones, layers, 4 * layers, update, 0.1 * update, np.array(waits), ones)


def named(*series):
    stragglers = Stragglers(group=2)
    return [[(list(slow.ranks), slow.cause) for slow in stragglers.update(one)] for one in series]


def test_each_kind_of_slowness_is_named_once_after_three_reports():
    def slow(factor):
        return reports(layers=(1, 1, factor, factor, 1, 1), update=(2, 1, 1, 1, 1, 4), waits=(0.5, 3, 0, 0, 0, 0))

    expected = [
        ([2, 3], "its layers take 1.5 times as long as on most ranks"),
        ([5], "its update takes 4.0 times as long as on most ranks"),
        ([1], "it waits for data 30% of the time"),
    ]
    assert named(slow(2), slow(3), slow(1.5), slow(2)) == [[], [], expected, []]


def test_a_good_report_starts_the_count_again():
    slow = reports(layers=(2, 2, 1, 1, np.nan, np.nan))
    assert [len(found) for found in named(slow, slow, reports(), slow, slow, slow)] == [0, 0, 0, 0, 0, 1]
