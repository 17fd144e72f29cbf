"""Classes that are written to disk field by field. A field may be added, but none of format 1 renamed or removed."""

import dataclasses

import pytest

from relight.incidents.incident import Incident
from relight.jobs.envs.python_env import Runtime
from relight.jobs.job import Handle, NodeState, Spec, State
from relight.jobs.request import Resources
from relight.record.checkpoint.manifest import ManifestEntry
from relight.record.failed_batch import FailedBatch
from relight.record.heartbeat import Heartbeat, StackSample
from relight.record.metrics import StepRow
from relight.s3.mirror import MirrorIndex
from relight.util.process import ProcessId

FORMAT_1 = {
    Incident: "cause certain action step phase op module file line value size samples samples_exact rank ranks holder "
    "summary advice source details",
    ManifestEntry: "kind type variable state bytes crc32 sharded files",
    ProcessId: "host pid started",
    Heartbeat: "rank attempt state steps has_begun quiet_s limit_s sight",
    StackSample: "stacks file line doing collective last_collective collectives mark",
    StepRow: "step steps time step_s loss device_allocated device_reserved device_peak device_limit host_process "
    "host_workers host_limit cgroup_used cgroup_cache",
    FailedBatch: "step loop keys tensors",
    Spec: "on submitted program request runtime stage stage_dir mirror git",
    Resources: "nodes gpus cores memory_mib time_s partition sbatch",
    Runtime: "python entry overlay requirements image container_program",
    State: "starts fruitless_starts activity variables warnings mirrored_step mirror_problem outcome",
    NodeState: "name activity warnings incident",
    Handle: "id process",
    MirrorIndex: "run writer finished checkpoints",
}


@pytest.mark.parametrize("kind", FORMAT_1, ids=lambda kind: kind.__name__)
def test_a_class_keeps_the_fields_of_format_1(kind):
    names = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else kind._fields
    assert set(FORMAT_1[kind].split()) <= set(names)
