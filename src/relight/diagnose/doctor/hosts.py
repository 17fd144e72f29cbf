"""Recognising WSL and Jetson, and the advice for them. The usual advice on the driver would do harm there."""

import re
from dataclasses import replace

from relight.diagnose.doctor.facts import Environment, Finding, Host

JETSON_TORCH = (
    "On a Jetson, install the torch that NVIDIA builds for your JetPack (cat /etc/nv_tegra_release), not PyPI's:\n"
    "  https://docs.nvidia.com/deeplearning/frameworks/install-pytorch-jetson-platform/"
)

_UPDATE_WINDOWS = "update NVIDIA's driver in Windows, and then run `wsl --update` and `wsl --shutdown` there."
_NO_LINUX_DRIVER = (
    "Install no NVIDIA driver inside WSL, and remove any that is there (nvidia-driver-*, libnvidia-compute-*): "
    "it hides the libcuda.so of Windows in /usr/lib/wsl/lib, which belongs first on LD_LIBRARY_PATH."
)

# In a kernel's release, or anywhere in a report.
_SIGNS: dict[Host, str] = {
    "wsl1": r"\b4\.4\.0-\d+-Microsoft",
    "wsl": r"microsoft-standard|(?i:\bWSL ?2?\b)",
    "jetson": r"-tegra\b|\(nvgpu\)|(?i:\bJet(?:son|Pack)\b)|\bL4T\b",
}

# By host, the kind of GPU, and the cause.
ADVICE: dict[tuple[str, str, str], tuple[str, ...]] = {
    ("wsl", "nvidia", "driver-too-old"): (f"To keep this torch, {_UPDATE_WINDOWS}", _NO_LINUX_DRIVER),
    ("wsl", "nvidia", "driver-mismatch"): (
        f"WSL uses the driver of Windows: {_UPDATE_WINDOWS}",
        _NO_LINUX_DRIVER,
        "In a container, update Docker Desktop or the NVIDIA Container Toolkit too.",
    ),
    ("wsl", "nvidia", "no-gpu-visible"): (
        f"WSL uses the driver of Windows: {_UPDATE_WINDOWS}",
        _NO_LINUX_DRIVER,
        "A GPU in TCC mode is not passed to WSL. With several GPUs, try one at a time: CUDA_VISIBLE_DEVICES=0.",
    ),
    ("wsl", "amd", "no-gpu-visible"): (
        "On WSL, ROCm needs AMD's driver in Windows and its runtime for WSL; `rocminfo` then lists the GPU.",
        "The runtime inside torch does not work on WSL: remove torch/lib/libhsa-runtime64.so*, "
        "so that the one in /opt/rocm/lib is used.",
    ),
    ("wsl1", "nvidia", "no-gpu-visible"): ("WSL 1 has no GPU. In Windows, run: wsl --set-version DISTRIBUTION 2",),
    ("wsl1", "amd", "no-gpu-visible"): ("WSL 1 has no GPU. In Windows, run: wsl --set-version DISTRIBUTION 2",),
    ("jetson", "nvidia", "driver-too-old"): ("A Jetson's driver is part of JetPack, and is updated only with it.",),
    ("jetson", "nvidia", "no-gpu-visible"): (
        JETSON_TORCH,
        "Check that you are in the groups video and render; in Docker, pass --runtime nvidia.",
    ),
}


def host_in(text: str) -> Host | None:
    return next((host for host, sign in _SIGNS.items() if re.search(sign, text)), None)


def with_advice_for_host(environment: Environment, finding: Finding) -> Finding:
    """Return the finding with this host's advice in place of the usual one."""
    if environment.hidden_gpus and not environment.gpus:  # The driver works: a variable hides its GPUs.
        return finding
    maker = "amd" if environment.torch and environment.torch.backend == "rocm" else "nvidia"
    advice = ADVICE.get((environment.host or "", maker, finding.cause))
    return replace(finding, advice=advice) if advice and finding.advice else finding
