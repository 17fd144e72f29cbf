"""The errors and warnings by which torch, CUDA and nvidia-smi tell of a broken set-up."""

FABRIC_MANAGER_STOPPED = "fabric-manager-stopped"  # a kind of driver-mismatch, with a cure of its own
TOO_OLD_FOR_TORCH = "PyTorch no longer supports this GPU because it is too old"
_NOT_INITIALIZED = "Error 802: system not yet initialized"

# Spaces and case are ignored, since terminals and web pages wrap text anywhere.
_PHRASES = {
    "driver-mismatch": (
        "Driver/library version mismatch",
        "system has unsupported display driver / cuda driver combination",
        "forward compatibility was attempted on non supported HW",
        "API mismatch: the client has the version",
        "Error 500: named symbol not found",
        _NOT_INITIALIZED,
    ),
    FABRIC_MANAGER_STOPPED: (_NOT_INITIALIZED,),
    "cpu-only-build": ("Torch not compiled with CUDA enabled", "has no attribute '_cuda_setDevice'"),
    "driver-too-old": (
        "The NVIDIA driver on your system is too old",
        "CUDA driver version is insufficient for CUDA runtime version",
        "PTX was compiled with an unsupported toolchain",
    ),
    "no-kernel-image": (
        "no kernel image is available",
        "is not compatible with the current PyTorch installation",
        TOO_OLD_FOR_TORCH,
        "which requires CUDA_VERSION >=",
        "does not include kernels for this GPU",
        "the CCs this version of PyTorch was built for",
        "CUDA error: invalid device function",
        "HIP error: invalid device function",
        "cuda runtime error (8) : invalid device function",
        "hipErrorNoBinaryForGpu",
        "hipErrorInvalidDeviceFunction",
        "HSA_STATUS_ERROR_INVALID_ISA",
        "Illegal seek for GPU arch",
        "No such file or directory for GPU arch",
    ),
    "hardware-fault": (
        "GPU has fallen off the bus",
        "GPU is lost",
        "uncorrectable ECC error encountered",
        "Unable to determine the device handle for GPU",
    ),
    "no-gpu-visible": (
        "No CUDA GPUs are available",
        "No HIP GPUs are available",
        "Found no NVIDIA driver on your system",
        "no CUDA-capable device is detected",
        "couldn't communicate with the NVIDIA driver",
        "No devices were found",
        "GPU access blocked by the operating system",
        "Failed to initialize NVML",
        "nvidia-smi: command not found",
        "nvidia-smi: not found",
        "Command 'nvidia-smi' not found",
        "'nvidia-smi' is not recognized",
        "CUDA driver initialization failed",
        "CUDA initialization: CUDA unknown error",
        "CUDA driver is a stub library",
        "Unexpected error from cudaGetDeviceCount",
        "no ROCm-capable device is detected",
        "Unable to open /dev/kfd",
        "ROCk module is NOT loaded",
    ),
    "library-mismatch": (
        "operator torchvision::nms does not exist",
        "Couldn't load custom C++ ops",
        "partially initialized module 'torchvision' has no attribute",
        "Could not run 'torchvision::nms' with arguments from the 'CUDA' backend",
        "were compiled with different CUDA",
    ),
    "shared-memory-full": ("insufficient shared memory (shm)", "workers are out of shared memory"),
}


def symptoms_in(text: str, *, ignoring: str = "") -> dict[str, str]:
    """Return, for each cause that `text` shows, a sentence that quotes it. One phrase may be ignored."""
    packed = _packed(text).replace(_packed(ignoring), "")
    shown = {cause: [phrase for phrase in phrases if _packed(phrase) in packed] for cause, phrases in _PHRASES.items()}
    return {cause: f'Reported: "{phrases[0]}".' for cause, phrases in shown.items() if phrases}


def _packed(text: str) -> str:
    return "".join(text.split()).lower()
