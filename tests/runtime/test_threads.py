"""Several threads that train."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from relight.guard.errors import BadBatchError
from support.protected import assert_same, state_of

SWEEP = """
import sys, threading, torch
from torch import nn
sys.setswitchinterval(1e-5)
def trial():
    for _ in range(3):
        model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)), nn.BatchNorm1d(8))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(150):
            optimizer.zero_grad()
            model(torch.eye(8)).pow(2).mean().backward()
            optimizer.step()
torch.optim.SGD([nn.Parameter(torch.ones(1))])
threads = [threading.Thread(target=trial) for _ in range(4)]
[thread.start() for thread in threads]
[thread.join() for thread in threads]
"""


@pytest.mark.slow
def test_threads_that_each_train_a_model_run_to_the_end(project):
    result = project.relight("run", project.write(SWEEP))
    assert (result.returncode, result.stderr, project.report()["status"]) == (0, "", "finished")


SEARCH = """
import sys, threading, torch
from relight.torch_utils.modules import instances_of
sys.addaudithook(lambda *_: None)
sys.setswitchinterval(1e-5)
searching = threading.Thread(target=lambda: [instances_of(torch.nn.Module) for _ in range(3)])
searching.start()
while searching.is_alive():
    tuple(number for number in range(300))
"""


@pytest.mark.slow
def test_a_search_of_the_heap_lets_other_threads_finish_their_tuples(project):
    result = project.python(project.write(SEARCH))
    assert (result.returncode, result.stderr) == (0, "")


def trial(device, values, in_step=lambda: None):
    model = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1)).to(device)
    nn.init.ones_(model[0].weight), nn.init.ones_(model[0].bias)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for value in values:
        optimizer.zero_grad()
        model(torch.tensor([[value], [0.0]], device=device))[0].backward()
        in_step()
        optimizer.step()
    return state_of(model)


@pytest.mark.parametrize("bad", range(3))
def test_a_skip_touches_only_its_own_thread(bad, protect):
    values = [[1.0, 2.0, math.nan if number == bad else 3.0, 4.0] for number in range(3)]
    expected = [trial("cpu", [value for value in own if not math.isnan(value)]) for own in values]
    protected, together = protect("skip"), threading.Barrier(3, timeout=60)
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda own: trial("cpu", own, together.wait), values))
    assert_same(found, expected)
    assert [incident.action for incident in protected.incidents] == ["skipped"]


def test_a_stop_is_raised_in_the_thread_at_fault(protect):
    protect()
    with ThreadPoolExecutor(1) as pool:

        def other_thread_fails():
            with pytest.raises(BadBatchError):
                pool.submit(trial, "cpu", [math.nan]).result()

        assert trial("cpu", [1.0, 2.0], other_thread_fails)["1.num_batches_tracked"] == 2


def test_the_count_follows_the_training_from_thread_to_thread(protect):
    protected = protect()
    trial("cpu", [1.0] * 2)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(trial, "cpu", [1.0] * 3).result()
    trial("cpu", [1.0] * 4)
    assert protected.steps == 9


def test_an_error_in_the_main_thread_has_the_step_of_the_thread_that_trains(protect):
    protected = protect()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(trial, "cpu", [1.0] * 3).result()
    assert protected.shutdown(KeyError()).incidents[0].step == 3
