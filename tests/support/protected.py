"""Protection inside the test's own process."""

import gc
import os

import torch

from relight.microbatch.backward import MicroBatcher
from relight.microbatch.report import SplitReport
from relight.record.config import Program, RunConfig
from relight.record.events.reader import read_run_state
from relight.record.shm import SharedMemory
from relight.record.start import start_run
from relight.runtime.bootstrap import activate
from relight.runtime.shutdown import ExitReason


class Protected:
    """Switches protection on as `relight run` does, and ends it through the real shutdown."""

    def __init__(self, path, policy, snapshot_every):
        gc.collect()  # An earlier test's optimizer would make this test's ops count as training.
        program = Program(name="test", cwd=os.getcwd())
        events = start_run(program, path)
        self.folder, self.memory = events.folder, SharedMemory.create()
        config = RunConfig(
            program=program,
            folder=str(path),
            policy=policy,
            snapshot_every=snapshot_every,
            shared_memory=list(map(os.dup, self.memory.descriptors)),
        )
        self.process = activate(events, config).process
        self.training = self.process.training

    @property
    def snapshotter(self):
        return self.training.checkpointer.snapshotter

    @property
    def incidents(self):
        return read_run_state(self.folder).incidents

    @property
    def steps(self):
        return read_run_state(self.folder).steps

    def shutdown(self, error):
        """Does what an uncaught `error` would, and returns the ExitReport."""
        return self.process.shut_down(ExitReason(error=error))

    def incident_of(self, train):
        """Returns the root incident of what `train` raises."""
        try:
            train()
        except Exception as error:
            return self.shutdown(error).incidents[0]
        raise AssertionError("nothing was raised")

    def microbatcher(self, models):
        """Returns what `run.backward` calls."""
        process, training = self.process, self.training
        report = SplitReport(training.loop, process.events, training.builder, training.monitor, process.reporter)
        return MicroBatcher(training.loop, process.events, report, models)

    def close(self):
        self.process.close()
        self.process.shutdown = None  # It holds the last error, whose frames would show their models to later tests.
        self.memory.close()


def state_of(model):
    return {name: tensor.detach().cpu().clone() for name, tensor in model.state_dict().items()}


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
