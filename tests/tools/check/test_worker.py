"""The workers, beyond what the tuner's tests show."""

import time
from functools import partial

from toy_op import CPU

from sparsemesh.tools.check.worker import Worker, call_all


def test_leaving_early_does_not_wait_for_a_call_that_hangs():
    workers = [Worker(300, CPU, interpret=True) for _ in range(2)]
    results = call_all(workers, [partial(time.sleep, 300), int, partial(time.sleep, 300), partial(time.sleep, 300)])
    assert next(results) == (1, 0)
    began = time.monotonic()
    results.close()
    assert time.monotonic() - began < 30
