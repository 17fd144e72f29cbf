"""Reading a whole report into an `Environment`."""

import re

from relight.diagnose.doctor.facts import BUILD_TIME_VARIABLES, Environment, Limits
from relight.diagnose.doctor.pasted import hardware, software
from relight.diagnose.doctor.pasted.text import cleaned, loosely
from relight.diagnose.doctor.symptoms import symptoms_in

_UNIT_BYTES = {"": 2**10, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}  # df counts in KiB
_VARIABLE = rf"""\b({"|".join(BUILD_TIME_VARIABLES)}|OMP_NUM_THREADS)['"\]]{{0,2}} ?= ?['"]?([\w.;+]{{0,80}})"""


def read_report(pasted: str) -> Environment:
    """Return what the text tells of a set-up. Any text will do: what is not recognised is passed over."""
    text = cleaned(pasted)
    torch, python, system = software.torch_in(text), software.python_in(text), software.system_in(text)
    gpus, symptoms = hardware.gpus_in(text), symptoms_in(text)
    if torch and torch.backend == "rocm":
        # On ROCm, torch passes an AMD chip's number off as a compute capability, and may warn about it.
        gpus = ()
        if "no longer supports" in symptoms.get("no-kernel-image", ""):
            del symptoms["no-kernel-image"]
    return Environment(
        is_pasted=True,
        gpus=gpus,
        driver=hardware.driver_in(text),
        driver_cuda=hardware.driver_cuda_in(text),
        system=system,
        machine=software.machine_in(text),
        python=python,
        glibc=software.glibc_in(text, python) if system != "windows" else (),
        torch=torch,
        companions=software.companions_in(text, torch),
        toolkit=software.toolkit_in(text),
        cuda_available=software.cuda_available_in(text),
        symptoms=symptoms,
        variables=dict(re.findall(_VARIABLE, text)),
        limits=_limits(text),
    )


def _limits(text: str) -> Limits:
    shm = re.search(r"\b(?:shm|tmpfs|none) (\d{1,12}(?:\.\d)?)([KMGT]?) \S{1,12} \S{1,12} \d{1,3}% /dev/shm", text)
    workers = re.search(rf"{loosely('DataLoader will create')}\s?(\d{{1,5}})", text)
    cores = re.search(rf"{loosely('worker in current system is')}\s?(\d{{1,5}})", text)
    return Limits(
        shm_bytes=int(float(shm[1]) * _UNIT_BYTES[shm[2]]) if shm else None,
        workers=int(workers[1]) if workers else None,
        cores=int(cores[1]) if cores else None,
    )
