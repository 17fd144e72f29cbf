"""Runs the doctor on one node, in the job's own environment."""

import json
import sys
from collections.abc import Sequence
from typing import Any

from relight.diagnose.doctor.describe import describe
from relight.diagnose.doctor.diagnosis import Diagnosis, diagnose
from relight.diagnose.doctor.loading import with_imports
from relight.diagnose.doctor.machine import can_launch, read_machine
from relight.incidents.incident import Incident
from relight.jobs.provenance import package_versions
from relight.report.doctor import diagnosis_text
from relight.util.nvml import read_nvml


def check_node(gpus: int) -> dict[str, Any]:
    """Return the findings. A failure that was seen is an `incident` and stops the job; a predicted one is a warning."""
    reading = read_nvml()
    environment = read_machine(sys.executable, describe(), reading)
    diagnosis = diagnose(with_imports(environment, launch=True) if gpus and can_launch(environment) else environment)
    launch, torch = diagnosis.environment.launch, environment.torch
    if launch:
        is_broken = launch.error is not None
    else:  # Without NVIDIA's library the GPUs may be another maker's.
        is_broken = bool(gpus and reading.failure != "no-library" and not environment.gpus)
        is_broken = is_broken and (torch is None or torch.backend == "cuda" or reading.failure is not None)
    findings = [finding for finding in diagnosis.findings if gpus or finding.cause == "library-mismatch"]
    return {
        "text": diagnosis_text(diagnosis),
        "packages": package_versions(),
        "incident": _incident(diagnosis).to_json() if is_broken else None,
        "warnings": [] if is_broken else [" ".join(finding.lines) for finding in findings],
    }


def _incident(diagnosis: Diagnosis) -> Incident:
    root, launch = next(iter(diagnosis.findings), None), diagnosis.environment.launch
    return Incident(
        cause=root.cause if root else "exception",
        certain=root.certain if root else True,
        rank=None,
        summary=" ".join(root.lines) if root else f"A first kernel failed: {launch.error if launch else 'no GPU'}",
        advice=list(diagnosis.advice),
    )


def main(arguments: Sequence[str]) -> None:
    print(json.dumps(check_node(int(arguments[0]))))
