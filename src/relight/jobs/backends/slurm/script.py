"""Writes the batch script. Whatever the user wrote stands in it as text."""

import os
import re
import shlex
from collections.abc import Sequence

from relight.jobs.backends.slurm.options import READ_VARIABLES, cores_of_task, merged
from relight.jobs.envs.python_env import own_command
from relight.jobs.job import Job, Spec
from relight.jobs.request import Resources, duration_text, margin_s

# A variable outranks a line of the script, so it is dropped where the script has that line.
_VARIABLES = {
    "--job-name": "SBATCH_JOB_NAME",
    "--account": "SBATCH_ACCOUNT",
    "--qos": "SBATCH_QOS",
    "--constraint": "SBATCH_CONSTRAINT",
    "--reservation": "SBATCH_RESERVATION",
    "--signal": "SBATCH_SIGNAL",
    "--requeue": "SBATCH_NO_REQUEUE",
}
_ALWAYS_DROPPED = ("OUTPUT", "ERROR", "OPEN_MODE", "EXPORT", "WAIT", "ARRAY_INX", "CLUSTERS")


def job_name(job: Job, request: Resources) -> str:
    named = [option.partition("=")[2] for option in request.sbatch if option.startswith("--job-name=")]
    return named[-1] if named else re.sub(r"[^\w.-]+", "_", job.run.path.name, flags=re.ASCII)[:80]


def overriding_variables(job: Job, request: Resources) -> list[str]:
    """Return the SBATCH_ variables that would override a line of the script."""
    names = {option.partition("=")[0] for option in _options(job, request)}
    outranking = [_VARIABLES[name] for name in names & _VARIABLES.keys()]
    return [*outranking, *READ_VARIABLES, *(f"SBATCH_{name}" for name in _ALWAYS_DROPPED)]


def is_script_of(job: Job, script: str) -> bool:
    """Return whether a batch script that Slurm holds starts this job."""
    return f" head {_word(str(job.path))} " in script


def batch_script(job: Job, spec: Spec, run_arguments: Sequence[str]) -> str:
    nodes = spec.request.nodes
    srun = ["srun", f"--nodes={nodes}", f"--ntasks={nodes}", "--export=ALL", "--input=all", "--quiet"]
    if cores := cores_of_task(spec.request):  # Slurm 22.05 does not hand it down.
        srun.append(f"--cpus-per-task={cores}")
    parts = (own_command("head", job.path), srun, ["--", *run_arguments])
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {_directive(option)}" for option in _options(job, spec.request)),
        "",
        *([] if _is_nameable(job) else [f"exec >>{_word(str(job.log))} 2>&1"]),
        "trap '' USR1",
        *["unset SLURM_CLUSTERS  # The job asks the cluster that it runs on."] * ("SLURM_CLUSTERS" in os.environ),
        f"cd {_word(spec.program.cwd or '.')} || exit",
        "",
        "# The head calls srun twice. First each node is checked, and stages the data. Then each starts `relight run`",
        "# (the supervisor, and torchrun under it) with the arguments after --.",
        "# Before the time limit, or when preempted, the head has the run save and requeues the job.",
        "exec " + " \\\n  ".join(" ".join(map(_word, part)) for part in parts),
    ]
    return "\n".join(lines) + "\n"


def _options(job: Job, request: Resources) -> list[str]:
    settings = {
        "job-name": job_name(job, request),
        "nodes": request.nodes,
        "ntasks-per-node": 1,
        "gres": ":".join(filter(None, ["gpu", request.gpu_type, str(request.gpus)])) if request.gpus else None,
        "cpus-per-task": cores_of_task(request),
        "mincpus": request.cores if "--exclusive" in request.sbatch else None,  # It only chooses among the nodes.
        "mem": None if request.memory_mib is None else f"{request.memory_mib}M",
        "time": request.time_s and duration_text(request.time_s),
        "partition": request.partition,
        "output": str(job.log).replace("%", "%%") if _is_nameable(job) else os.devnull,
        "open-mode": "append",  # A requeue would empty the log.
        "export": "ALL",
        "signal": f"B:USR1@{margin_s(request.time_s)}",
    }
    own = [f"--{name}={value}" for name, value in settings.items() if value is not None]
    own += [] if request.has_option("--no-requeue") else ["--requeue"]
    return merged(own, request)


def _is_nameable(job: Job) -> bool:
    """Return whether --output can name the log: a directive holds no line break, and Slurm drops a backslash."""
    return str(job.log).isprintable() and "\\" not in str(job.log)


def _directive(option: str) -> str:
    """Quote an option for an #SBATCH line. sbatch reads these itself, and expands nothing."""
    name, equals, value = option.partition("=")
    if re.fullmatch(r"[\w@%+=:,./-]*", value):
        return option
    return name + equals + '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'


def _word(text: str) -> str:
    """Quote a word for bash on one line: sbatch refuses a carriage return, and takes a line's start for a directive."""
    if text.isprintable():
        return shlex.quote(text)
    plain = (
        chr(byte) if 32 <= byte < 127 and chr(byte) not in "'\\" else f"\\x{byte:02x}" for byte in os.fsencode(text)
    )
    return f"$'{''.join(plain)}'"
