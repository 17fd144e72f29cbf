"""Causes in how torch, its companions and the driver are installed."""

from relight.incidents.causes.schema import Cause, likely, sure, weak

_DOCTOR = "Run `relight doctor` on that machine: it names the build that fits, and the command to install it."
_CUDA_LIBRARY = "lib{cudnn|cublas|cudart|cusparse|cusolver|cufft|curand|cupti|nccl|nvrtc|nvJitLink|torch|c10|caffe2}"
# Libraries print these about an optional part, and go on without it.
_OPTIONAL = "Failed to load image Python extension|dso_loader|dlerror|TensorRT|Disabling its usage"

ROWS = (
    Cause(
        name="no-kernel-image",
        title="no kernel image for this GPU",
        patterns=(
            sure(
                "no kernel image is available",
                "{cudaErrorNoKernelImageForDevice|CUDA_ERROR_NO_BINARY_FOR_GPU|hipErrorNoBinaryForGpu}",
                "{invalid device function|hipErrorInvalidDeviceFunction|CUDNN_STATUS_ARCH_MISMATCH}",
                "Unable to find code object for all current devices",
                "TensileLibrary...for GPU arch",
                "invalid value for --gpu-architecture",
                "sm_#' is not defined for option 'gpu-name",
                "Unsupported gpu architecture 'compute_",
                "cuda runtime error ({48|209})",
            ),
            sure(
                "is not compatible with the current PyTorch installation",
                "The current PyTorch install supports CUDA capabilities",
                "no longer supports this GPU because it is too old",
                "which is of {cuda|compute} capability",
                "Minimum and Maximum cuda capability supported by this version",
                "requires CUDA_VERSION >= #",
                in_warnings=True,
            ),
        ),
        advice=("Install a torch build that was compiled for this GPU.", _DOCTOR),
    ),
    Cause(
        name="driver-too-old",
        title="NVIDIA driver too old",
        patterns=(
            sure(
                "driver on your system is too old",
                "CUDA driver version is insufficient",
                "{cudaErrorInsufficientDriver|cuda runtime error (35)}",
                "the provided PTX was compiled with an unsupported toolchain",
                "{CUDA_ERROR_UNSUPPORTED_PTX_VERSION|cudaErrorUnsupportedPtxVersion}",
                "API call is not supported in the installed CUDA driver",
                "unsatisfied condition: cuda>=",
                "This container was built for NVIDIA Driver Release * or later, but",
                in_warnings=True,
            ),
        ),
        advice=("Install a torch build for an older CUDA, or have the driver updated.", _DOCTOR),
    ),
    Cause(
        name="driver-mismatch",
        title="NVIDIA driver and its library differ",
        patterns=(
            sure(
                "Driver/library version mismatch",
                "{NVMLError_LibRmVersionMismatch|RM has detected an NVML/RM version mismatch}",
                "unsupported display driver / cuda driver combination",
                "forward compatibility was attempted on non",
                "{CUDA_ERROR_SYSTEM_DRIVER_MISMATCH|cudaErrorSystemDriverMismatch}",
                "{CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE|cudaErrorCompatNotSupportedOnDevice}",
                "cuda runtime error ({803|804})",
                "NVRM: API mismatch",
                "kernel version # does not match DSO version",
                in_warnings=True,
            ),
            likely(
                "Error 802: system not yet initialized",
                in_warnings=True,
                note="On a machine with NVSwitch, nvidia-fabricmanager is stopped or is not of the driver's version: "
                "look at `systemctl status nvidia-fabricmanager` before anything else.",
            ),
        ),
        advice=(
            "If the driver was updated while it was loaded, have the machine rebooted.",
            "In a container, take cuda/compat and any other copy of libcuda.so out of LD_LIBRARY_PATH.",
        ),
    ),
    Cause(
        name="cpu-only-build",
        title="torch was built without CUDA",
        patterns=(
            sure(
                "Torch not compiled with CUDA",
                "PyTorch was compiled without CUDA support",
                "PyTorch is not linked with support for cuda devices",
                "Cannot initialize CUDA without ATen_cuda library",
                "'torch._C' has no attribute '_cuda_",
                "torch.cuda.*Tensor {not available|is not enabled}",
                "Tried to instantiate dummy base class {Event|Stream|CUDAGraph|_Cuda}",
            ),
            likely(
                "Could not run 'aten::*' with arguments from the 'CUDA' backend",
                "Distributed package doesn't have NCCL built in",
                note="A build without CUDA says this. No Windows or macOS build has NCCL: use gloo there.",
            ),
        ),
        advice=("Install a CUDA build of torch; on a machine without an NVIDIA GPU, use device='cpu'.", _DOCTOR),
    ),
    Cause(
        name="no-gpu-visible",
        title="no GPU visible",
        patterns=(
            sure(
                "No {CUDA|HIP} GPUs are available",
                "no {CUDA|ROCm}-capable device is detected",
                "Found no NVIDIA driver",
                "couldn't communicate with the NVIDIA driver",
                "{cudaErrorNoDevice|hipErrorNoDevice|cuda runtime error (38)|cuda runtime error (100)}",
                "only supported with GPUs, no GPUs found",
                "No supported gpu backend found",
                "You requested {GPUs|gpu}...But your machine only has: []",
                "on a CUDA device but torch.cuda.is_available() is False",
                "could not select device driver",
                "CUDA driver initialization failed, you might not have a CUDA gpu",
                unless="cuInit|stream_executor",  # TensorFlow says so too, wherever it is imported
                in_warnings=True,
            ),
            likely(
                "CUDA unknown error - this may be due to an incorrectly set up environment",
                "Failed to initialize NVML: Unknown Error",
                in_warnings=True,
                note="The driver cannot be reached: this happens after a suspend, or when a container loses its GPU.",
            ),
            likely(
                "invalid device ordinal",
                "CUDA-capable device{s are|(s) is/are} busy or unavailable",
                "Attempting to deserialize object on CUDA device # but torch.cuda.device_count() is",
                note="The GPU that was asked for is not among those that this process may use.",
            ),
            likely(
                "Torch is not able to use GPU",
                "Error: {CUDA is not available|No GPU found|No GPUs available|CUDA unavailable}",
                "libcuda.so{|.1}: cannot open shared object file",
                "Invalid CUDA *device*requested",
                unless=_OPTIONAL,
            ),
        ),
        advice=("Check `nvidia-smi`, CUDA_VISIBLE_DEVICES, and that the job or container was given a GPU.", _DOCTOR),
        follows=("driver-too-old", "driver-mismatch", "cpu-only-build", "hardware-fault", "cuda-fork"),
    ),
    Cause(
        name="library-mismatch",
        title="libraries of different releases",
        patterns=(
            sure(
                "operator torch{vision|audio}::* does not exist",
                "Could not run 'torchvision::*' with arguments from the",
                "No such operator torchvision::",
                "Couldn't load custom C++ ops",
                "partially initialized module 'torchvision' has no attribute",
                "{were|was} compiled with different CUDA {major|} versions",
                "PyTorch has CUDA version * {and|whereas} torch* has CUDA version",
                "mismatches the version that was used to compile PyTorch",
                "does not match the version {torch was compiled with|used to compile Pytorch}",
                "cuDNN version {incompatibility|mismatch}",
                "CUDNN_STATUS_{SUBLIBRARY_|}VERSION_MISMATCH",
                "CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED",
                "Mismatched NCCL version detected",
                "undefined symbol",
                "Symbol not found: _",
                "Reason: Incompatible library version",
                "not defined in file * with link time reference",
                "version `{GLIBC|GLIBCXX|CXXABI}_#' not found",
                "version `lib*' not found (required by",
                _CUDA_LIBRARY + "*: cannot open shared object file",
                "{Could not|Unable to} {load|locate} {library|symbol|any of|} {lib|}{cudnn|cublas}",
                "Library {lib|}cublas* is not found",
                "numpy.dtype size changed",
                "RuntimeError: Numpy is not available",
                unless=_OPTIONAL,
            ),
            likely(
                "DLL load failed",
                "Library not loaded: @rpath",
                "Error loading ...or one of its dependencies",
                "The specified procedure could not be found",
                "cannot open shared object file",
                unless=_OPTIONAL + "|paging file|libGL|libcuda.so|libnet|libnccl-net|plugin",
                note="A compiled library, or one that it needs, is missing or of another release.",
            ),
            weak("torch{vision|audio} * requires torch==*, but you have torch", note="pip says so as it installs."),
        ),
        advice=(
            "Install torch and its companion packages together, from one index, and rebuild extensions against it.",
            "Try with LD_LIBRARY_PATH unset: a system CUDA or cuDNN there hides the one that torch ships.",
        ),
    ),
    Cause(
        name="cuda-fork",
        title="CUDA used in a forked process",
        patterns=(
            sure("re-initialize {CUDA|XPU} in forked subprocess", "you must use the 'spawn' start method"),
            likely(
                "{CUDA error|cuda runtime error (3)}: initialization error",
                in_warnings=True,
                note="CUDA says this in a process that was forked after its parent had used the GPU.",
            ),
        ),
        advice=("Keep the dataset on the CPU, or pass multiprocessing_context='spawn' to the DataLoader.",),
    ),
)
