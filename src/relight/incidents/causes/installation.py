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
                "cuda runtime error ({48|98|209})",
            ),
            sure(
                "rocBLAS error: Cannot read ...TensileLibrary...for GPU arch",
                "HIP error: invalid device function",
                advice="On an AMD GPU that the build leaves out, HSA_OVERRIDE_GFX_VERSION (10.3.0 for RDNA 2, 11.0.0 "
                "for RDNA 3) may let it use the kernels of a close relative.",
            ),
            likely("device kernel image is invalid", "Unknown CUDA arch (*) or GPU not supported"),
            likely("THCudaCheck FAIL", line=r"error=(48|98|209)\b"),
            likely("rocBLAS error: Cannot read ...TensileLibrary", note="rocBLAS has no kernels for this GPU."),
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
                "{802|CUDA error|CUDA driver error}: system not yet initialized",
                "{cudaErrorSystemNotReady|CUDA_ERROR_SYSTEM_NOT_READY}",
                "fabric manager NVIDIA GPU driver interface version ...don't match",
                in_warnings=True,
                note="On a machine with NVSwitch, the Fabric Manager is stopped or is not of the driver's version.",
                advice="Have nvidia-fabricmanager installed in exactly the driver's version, and started: "
                "`systemctl status nvidia-fabricmanager` shows why it is not running.",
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
                "{No supported gpu backend found|CUDAAccelerator can not run on your system}",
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
                "{Unsloth cannot find any torch accelerator|Unsloth: No NVIDIA GPU found|0 active drivers ([])}",
                "Error: {CUDA is not available|No GPU found|No GPUs available|CUDA unavailable}",
                "libcuda.so{|.1}: cannot open shared object file",
                "Invalid CUDA *device*requested",
                "Failed to infer device type",
                unless=_OPTIONAL,
            ),
            likely("IndexError: list index out of range", near="_get_cuda_arch_flags", note="The build saw no GPU."),
            likely("ZeroDivisionError", near="rank % num_gpus|torch.cuda.device_count()|// ngpus_per_node"),
        ),
        advice=("Check `nvidia-smi`, CUDA_VISIBLE_DEVICES, and that the job or container was given a GPU.", _DOCTOR),
        follows=(
            "driver-too-old",
            "driver-mismatch",
            "cpu-only-build",
            "hardware-fault",
            "cuda-fork",
            "more-ranks-than-gpus",
        ),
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
                "numpy.core.{multiarray|umath} failed to import",
                "xFormers wasn't {build|built} with CUDA support",
                unless=_OPTIONAL,
            ),
            sure(
                "mismatches the version that was used to compile PyTorch",
                "does not match the version {torch was compiled with|used to compile Pytorch}",
                advice="Point CUDA_HOME at a CUDA toolkit of the version in torch.version.cuda, or install the torch "
                "build for the toolkit that you have.",
            ),
            sure(
                "cannot import name '*' from 'triton",
                "module 'triton*' has no attribute",
                raised=True,
                near="torch/_inductor|torch/_dynamo|torch/utils/_triton|triton_key|AttrsDescriptor",
                advice="Each torch works with one version of Triton: install torch again, and let it choose Triton.",
            ),
            sure(
                "CUDA Setup failed despite {GPU|CUDA} being available",
                "Error: Configured CUDA binary not found at",
                advice="Upgrade bitsandbytes; `python -m bitsandbytes` shows which CUDA library it looks for.",
            ),
            sure(
                "Could not load libtorchcodec",
                advice="Install FFmpeg's shared libraries, and the torchcodec release that goes with this torch.",
            ),
            likely(
                "{numpy.dtype size changed|Numpy is not available|_ARRAY_API not found}",
                advice="Upgrade the package that was built for NumPy 1, or install `numpy<2`.",
            ),
            likely(
                "ImportError: cannot import name '*' from 'torch",
                line=r"from .torch\b",
                near="torchvision/__init__.py|torchaudio/__init__.py|torchtext/__init__.py",
                note="A companion package asks for a name that this release of torch does not have.",
            ),
            likely(
                "{Not compiled with GPU support|implementation for device cuda:# not found}",
                raised=True,
                advice="An extension was built without CUDA: build it again where nvcc and a GPU are present.",
            ),
            likely(
                "OMP: Error #: Initializing libiomp5",
                "MKL_THREADING_LAYER=INTEL is incompatible with libgomp",
                advice="Two OpenMP libraries are loaded: take NumPy and torch both from pip, or both from conda.",
            ),
            likely(
                "DLL load failed",
                "Library not loaded: @rpath",
                "Error loading ...or one of its dependencies",
                "The specified procedure could not be found",
                "cannot open shared object file",
                unless=_OPTIONAL
                + "|torch_extensions|paging file|libGL|libgthread|libcuda.so|libnet|libnccl-net|plugin",
                note="A compiled library, or one that it needs, is missing or of another release.",
            ),
            weak("A module that was compiled using NumPy 1.x cannot be run in", note="An import may go on after this."),
            weak("torch{vision|audio} * requires torch==*, but you have torch", note="pip says so as it installs."),
            likely(
                "Could not find the bitsandbytes CUDA binary",
                "'NoneType' object has no attribute '{cquantize|cdequantize|cadam|cget_col_row|cint8}",
                "name 'str2optimizer",
                advice="Upgrade bitsandbytes; `python -m bitsandbytes` shows which CUDA library it looks for.",
            ),
            likely(
                "'_OpNamespace' '*' object has no attribute",
                "Ensure that it is registered via torch::class_",
                note="A package's compiled ops did not load.",
            ),
            likely(
                "{failed to open libnvrtc|Multiple libcudart libraries found|cannot allocate memory in static TLS}",
                "{No execution plans support the graph|No valid execution plans built|CUFFT_INTERNAL_ERROR}",
            ),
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
            sure(
                "can't create new processes if CUDA is already initialized",
                advice="Restart the kernel, and use the GPU only inside the function that is launched.",
            ),
            likely(
                "{CUDA error|cuda runtime error (3)}: initialization error",
                in_warnings=True,
                note="CUDA says this in a process that was forked after its parent had used the GPU.",
            ),
        ),
        advice=("Keep the dataset on the CPU, or pass multiprocessing_context='spawn' to the DataLoader.",),
    ),
)
