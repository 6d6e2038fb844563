"""How long Ctrl-C takes to stop long work, at worst over several moments."""

import os
import signal
import threading
import time
from dataclasses import replace
from functools import partial

from pyro_disco import DecisionTreeField, FactorType, IntensityTests
from tests.benchmarks.size import picture, regions
from tests.benchmarks.workloads import W1, W2, W3, build


def delay(work, moment):
    """The clock starts when the signal is due, so that waiting for the GIL counts too."""
    timer = threading.Timer(moment, os.kill, (os.getpid(), signal.SIGINT))
    due = time.perf_counter() + moment
    timer.start()
    try:
        work()
    except KeyboardInterrupt:
        return time.perf_counter() - due
    timer.cancel()
    return 0.0


def cases(side):
    num_images = max(side // 256 + 1, 5)  # enough for all 8 labels, for which loops are compiled
    images, labels = (
        [make(seed, max(side // 4, 128)) for seed in range(num_images)]
        for make in (picture, regions)
    )
    field = partial(DecisionTreeField, progress=False, classes=range(8))
    wide = IntensityTests(num_tests=side), [FactorType([(0, 0), (0, 1)], 4, 20)]
    binary, eight = (
        build(*workload.resized(side).arrays())
        for workload in (replace(W1, offsets=W2.offsets), W2)
    )
    many = build(*replace(W3, num_labels=200, num_tables=4).resized(side // 8).arrays())
    return {
        "64 binary chains": lambda: binary.marginals("gibbs", num_chains=64, num_sweeps=side),
        "16 chains of 8 labels": lambda: eight.marginals("gibbs", num_chains=16, num_sweeps=side),
        "TRW-S with 200 labels": lambda: many.map("trws"),
        "a default fit": lambda: field().fit(images, labels),
        "a fit of wide trees": lambda: field(wide[1], wide[0]).fit(images, labels),
    }


signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs start with it ignored
for compile_it in cases(64).values():
    compile_it()
for name, work in cases(2048).items():
    print(f"{name:<26}{max(delay(work, moment) for moment in (0.7, 2, 4, 9)):.2f} s", flush=True)
