"""Chooses which of the submitter's environment variables the pods get. Most describe only the submitter's machine."""

import os
import re

from relight.jobs.job import Spec

_PASSED_ON = (
    r"(AWS|RELIGHT|PIP|HF|TRANSFORMERS|WANDB|MLFLOW|COMET|NEPTUNE|CLEARML|NCCL|GLOO|TORCH|PYTORCH|CUBLAS|OMP)_\w+"
    r"|PYTHONHASHSEED|TOKENIZERS_PARALLELISM"
)
# They lead to files in the submitter's home.
_OF_THIS_MACHINE = ("AWS_PROFILE", "AWS_DEFAULT_PROFILE", "AWS_ROLE_ARN")
# Credentials of these kinds belong to the machine, and a pod has its own.
_ROLES = ("iam-role", "container-role", "assume-role-with-web-identity")


def pod_variables(spec: Spec) -> dict[str, str]:
    """Return the settings and credentials of the usual libraries, less those that name a file outside the volume."""
    pods = spec.request.pods
    assert pods
    variables = {
        name: value
        for name, value in os.environ.items()
        if re.fullmatch(_PASSED_ON, name) and name not in _OF_THIS_MACHINE
        if not os.path.isabs(value) or pods.holds(value)
    }
    return variables | (_s3_variables() if spec.stage or spec.mirror else {})


def _s3_variables() -> dict[str, str]:
    """Return what the submitter's AWS profile says, as variables."""
    from relight.s3.settings import find_settings  # Needs the s3 extra.

    settings = find_settings()
    variables = {"AWS_ENDPOINT_URL_S3": settings.endpoint, "AWS_REGION": settings.region}
    if settings.credentials and settings.credentials.method not in _ROLES:
        names = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
        variables |= zip(names, settings.credentials.get_frozen_credentials(), strict=False)
    return {name: value for name, value in variables.items() if value}
