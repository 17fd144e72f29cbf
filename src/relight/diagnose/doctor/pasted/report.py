"""Reading a whole report into an `Environment`."""

import re

from relight.diagnose.doctor.facts import BUILD_TIME_VARIABLES, Environment, Limits, LoadFailure
from relight.diagnose.doctor.hosts import host_in
from relight.diagnose.doctor.pasted import hardware, software
from relight.diagnose.doctor.pasted.imports import load_failures_in, package_at_fault
from relight.diagnose.doctor.pasted.text import cleaned, loosely
from relight.diagnose.doctor.rocm import OVERRIDE
from relight.diagnose.doctor.symptoms import TOO_OLD_FOR_TORCH, symptoms_in
from relight.diagnose.wheels.gpus import capabilities_of

_UNIT_BYTES = {"": 2**10, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}  # df counts in KiB
_VARIABLE = (
    rf"""\b({"|".join(BUILD_TIME_VARIABLES)}|OMP_NUM_THREADS|{OVERRIDE})['"\]]{{0,2}} ?= ?['"]?([\w.;+]{{0,80}})"""
)


def read_report(pasted: str) -> Environment:
    """Return what the text tells of a set-up. Any text will do: what is not recognised is passed over."""
    text = cleaned(pasted)
    torch, python, system = software.torch_in(text), software.python_in(text), software.system_in(text)
    gpus, symptoms = hardware.gpus_in(text), symptoms_in(text)
    if torch and torch.backend == "rocm":
        # On ROCm, torch passes an AMD chip's number off as a compute capability, and may warn about it.
        gpus = tuple(gpu for gpu in gpus if capabilities_of(gpu.name))
        symptoms = symptoms_in(text, ignoring=TOO_OLD_FOR_TORCH)
    host = host_in(text) if system not in ("windows", "macos") else None
    if host == "jetson" and "x86_64" in text:  # It is only mentioned.
        host = None
    cuda_available = software.cuda_available_in(text)
    failures = load_failures_in(text, has_torch_run=cuda_available is not None)
    if torch and not failures and software.could_not_import_torch(text):
        failures = (LoadFailure(package="torch", error='collect_env cannot import it, and says "N/A" of it.'),)
    return Environment(
        is_pasted=True,
        gpus=gpus,
        amd_gpus=hardware.amd_gpus_in(text),
        driver=hardware.driver_in(text),
        driver_cuda=hardware.driver_cuda_in(text),
        system=system,
        machine="aarch64" if host == "jetson" else software.machine_in(text),
        host=host,
        python=python,
        glibc=software.glibc_in(text, python) if system != "windows" else (),
        torch=torch,
        companions=software.companions_in(text, torch),
        other_torch=software.other_torch_in(text, torch),
        extensions=software.extensions_in(text, torch),
        load_failures=failures,
        package_without_kernels=package_at_fault(text, loosely("no kernel image is available")),
        toolkit=software.toolkit_in(text),
        cuda_available=cuda_available,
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
