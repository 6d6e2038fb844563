import os
import sys
import time
from contextlib import closing
from itertools import count

import psutil
import pytest

from pyro_disco.runtime import forks
from pyro_disco.runtime.forks import Job, side_by_side

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")


def test_items_are_zipped_as_they_were_when_made_and_states_come_back():
    def job(pause):
        made = []

        def items():
            for number in range(4):
                time.sleep(pause)
                made.append(number)
                yield made

        return Job(items, lambda: (pause, len(made)))

    states = []
    results = list(side_by_side([job(0), job(0.06)], 4, states.append))
    assert results == [[list(range(length))] * 2 for length in range(1, 5)]
    assert sorted(states) == [(0, 4), (0.06, 4)]


def test_a_worker_that_dies_is_reported():
    with pytest.raises(RuntimeError, match="process died"):
        list(side_by_side([Job(lambda: map(os._exit, [1]), list)], 1, print))


def test_an_error_that_cannot_be_pickled_still_arrives():
    class LocalError(Exception):
        pass

    def items():
        yield 1
        raise LocalError("the cause")

    with pytest.raises(RuntimeError, match=r"LocalError.*the cause"):
        list(side_by_side([Job(items, list)], 2, list))


def test_stopping_does_not_wait_for_a_long_step(monkeypatch):
    monkeypatch.setattr(forks, "_SECONDS_PER_BATCH", 0)
    monkeypatch.setattr(forks, "_SECONDS_TO_STOP", 0.1)

    def items():
        for number in count():
            time.sleep(600 * number)
            yield os.getpid()

    states = []
    with closing(side_by_side([Job(items, list)], 5, states.append)) as results:
        (pid,) = next(results)
    assert states == []
    assert not psutil.pid_exists(pid)
