"""Reads what `--sbatch` options and sbatch's own variables ask for, so that relight plans for the same job."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any

from relight.jobs.request import Resources, parse_duration_s, parse_memory_mib
from relight.util.errors import CommandError

# relight finds the job by these, or starts its processes itself.
_RESERVED = (
    "--array --clusters --nodes --ntasks --tasks-per-node --ntasks-per-node --ntasks-per-core --ntasks-per-socket "
    "--ntasks-per-gpu --ntasks-per-tres --gpus-per-socket --wrap --wait --chdir --output --error --open-mode --export "
    "--test-only --quiet"
)
_GPU_COUNTS = ("--gpus", "--gpus-per-node", "--gpus-per-task")
# For each setting of relight's, the options of sbatch that ask for the same, with their variables.
_EQUIVALENTS: dict[str, dict[str, str | None]] = {
    "partition": {"--partition": "SBATCH_PARTITION"},
    "time": {"--time": "SBATCH_TIMELIMIT"},
    "memory": {
        "--mem": "SBATCH_MEM_PER_NODE",
        "--mem-per-cpu": "SBATCH_MEM_PER_CPU",
        "--mem-per-gpu": "SBATCH_MEM_PER_GPU",
    },
    "cores": {"--cpus-per-task": None, "--cpus-per-gpu": "SBATCH_CPUS_PER_GPU"},
    "gpus": {
        "--gres": "SBATCH_GRES",
        "--gpus": "SBATCH_GPUS",
        "--gpus-per-node": "SBATCH_GPUS_PER_NODE",
        "--gpus-per-task": "SBATCH_GPUS_PER_TASK",
    },
}
_ALSO_READ = ("--exclusive", "--job-name", "--signal", "--requeue", "--no-requeue", "--oom-kill-step")
# The script has a line for each of these that is to count. The variable would outrank it, or contradict it.
READ_VARIABLES = [variable for options in _EQUIVALENTS.values() for variable in options.values() if variable]


def settings_from_sbatch(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of `job submit` that follow from its `--sbatch` options and from sbatch's variables.

    As in the script, an `--sbatch` option outranks relight's own, and either outranks a variable.
    """
    words = [_in_full(option) for option in given["sbatch"]]
    words += _from_variables(given, _values(words).keys())
    values = _values(words)
    found = {
        "partition": values.get("--partition"),
        "time": _parsed(parse_duration_s, values.get("--time")),
        "memory": _parsed(parse_memory_mib, values.get("--mem")),
        "cores": _parsed(int, values.get("--cpus-per-task")),
    }
    settings = {name: value for name, value in found.items() if values.keys() & _EQUIVALENTS[name].keys()}
    gpus = _gpus_on_a_node(values, given["nodes"])
    return {**settings, "gpus": given["gpus"] if gpus is None else gpus, "sbatch": words}


def check_options(request: Resources) -> None:
    for option in (*request.sbatch, f"--partition={request.partition or 'default'}"):
        name, _, value = option.partition("=")
        if not re.fullmatch(r"--[a-z][a-z-]*", name) or not option.isprintable():
            raise CommandError(f"{option!r} is not one long option of sbatch on one line, as in --sbatch=--qos=high")
        if any(name in options for options in _EQUIVALENTS.values()):
            if not value:
                raise CommandError(f"sbatch's {name} needs a value, as in --sbatch={name}=VALUE")
        elif meant := next((reserved for reserved in _RESERVED.split() if reserved.startswith(name)), None):
            raise CommandError(f"relight sets sbatch's {meant} itself, or cannot follow a job that has it")


def cores_of_task(request: Resources) -> int | None:
    """Return the value for --cpus-per-task, or None where it would keep the task from cores that the job has got."""
    takes_more = "--exclusive" in request.sbatch or request.has_option("--cpus-per-gpu")
    return None if takes_more and not request.has_option("--cpus-per-task") else request.cores


def merged(own: Sequence[str], request: Resources) -> list[str]:
    """Return relight's `own` options and the user's, which replace those that ask for the same."""
    theirs, mine = _values(request.sbatch), _values(own)
    words = list(request.sbatch)
    if _gpus_on_a_node(theirs, request.nodes) is not None:
        mine.pop("--gres", None)
    elif "--gres" in theirs and "--gres" in mine:  # Only the last --gres counts, and theirs is for something else.
        words = [f"{word},{mine['--gres']}" if word.startswith("--gres=") else word for word in words]
    if not theirs.keys().isdisjoint(_EQUIVALENTS["memory"]):
        mine.pop("--mem", None)
    return [*(word for word in own if word.partition("=")[0] in mine.keys() - theirs.keys()), *words]


def _from_variables(given: Mapping[str, Any], named: Set[str]) -> Iterator[str]:
    """Yield, as options, the variables that no option outranks."""
    for setting, options in _EQUIVALENTS.items():
        is_open = given[setting] is None and named.isdisjoint(options)
        for name, variable in options.items():
            value = os.environ.get(variable, "") if variable else ""
            is_another_resource = name == "--gres" and name not in named and _gpus_on_a_node({name: value}, 1) is None
            if value and (is_open or is_another_resource):
                yield f"{name}={value}"
    if os.environ.get("SBATCH_EXCLUSIVE") in ("", "exclusive") and "--exclusive" not in named:
        yield "--exclusive"


def _in_full(option: str) -> str:
    """Spell out an abbreviation of an option that relight reads. sbatch takes any prefix that only one option has."""
    name, equals, value = option.partition("=")
    known = [*(each for options in _EQUIVALENTS.values() for each in options), *_ALSO_READ, *_RESERVED.split()]
    meant = [each for each in known if each.startswith(name)]
    return meant[0] + equals + value if len(meant) == 1 else option


def _values(words: Sequence[str]) -> dict[str, str]:
    return {name: value for name, _, value in (word.partition("=") for word in words)}


def _parsed(parse: Callable[[str], int], text: str | None) -> int | None:
    try:
        return parse(text) if text else None
    except (CommandError, ValueError):  # Such as --time=infinite. It is for sbatch to judge.
        return None


def _gpus_on_a_node(values: Mapping[str, str], nodes: int) -> int | None:
    """Return the count in `--gres=gpu:a100:2,tmp:9G`, `--gpus-per-node=a100:2` and their like, or None if none is."""
    if "--gpus" in values and nodes > 1:
        raise CommandError("sbatch's --gpus may give the nodes unequal shares: use relight's --gpus, which is for each")
    if values.get("--gres") == "none":
        return 0
    entries = next((values[name].split(",") for name in _GPU_COUNTS if name in values), None)
    entries = entries or re.findall(r"(?:^|,)(?:gres[:/])?(gpu(?:[:=][^,]*)?)(?=,|$)", values.get("--gres", ""))
    counts = [re.split("[:=]", entry)[-1] for entry in entries]
    return sum(int(count) if count.isdecimal() else 1 for count in counts) if counts else None
