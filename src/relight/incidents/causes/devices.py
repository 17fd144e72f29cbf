"""Causes in what the devices can do, how many there are, and how they are linked."""

from relight.incidents.causes.schema import Cause, likely, sure

_RANKS = "local_rank|torchrun|torch/distributed|init_dist|deepspeed|accelerate/state|mp.spawn|spawn.py"

ROWS = (
    Cause(
        name="unsupported-on-device",
        title="not supported on this device",
        patterns=(
            sure(
                "MPS framework doesn't support float64",
                "Trying to convert * to the MPS backend but it does not have support for that dtype",
                "{BFloat16|float64|Double|ComplexDouble} is {not|only} supported on {MPS|macOS}",
                "{fp16|bf16} mixed precision requires a GPU (not 'mps')",
                advice="MPS lacks this dtype: convert to float32 before moving to the device, in the dataset too.",
            ),
            sure(
                "is not currently {implemented|supported} {for|on} the {MPS|XPU} {device|backend}",
                "Could not run '*' with arguments from the '{|Sparse}MPS' backend",
                advice="On MPS, PYTORCH_ENABLE_MPS_FALLBACK=1, set before torch is imported, runs such ops on the CPU.",
            ),
            sure(
                "{not supported|not implemented|unsupported} {on|for|at|by} {|the} MPS",
                "MPS {does not|doesn't} support",
                "Adaptive pool MPS: input sizes must be divisible",
                "unsupported autocast device_type",
                "Required aspect fp64 is not supported on the device",
                raised=True,
            ),
            sure(
                "FlashAttention{|#} {|backward} only supports {Ampere|Turing|Hopper|AMD|gfx}",
                "FlashAttention {forward|backward} only supports head dimension",
                "FlashAttention backward for head dim > # requires",
                "FlashAttention# requires compute capability",
                "Flash Attention # is not available on CPU",
                "does not support {Flash Attention #|an attention implementation through}",
                "No operator found for `memory_efficient_attention",
                "No available kernel. Aborting execution",
                "No dot product attention {backend is available|support} for the provided inputs",
                "Expected is_sm{80|90} * to be true",
                advice="Use another attention kernel: attn_implementation='sdpa' or 'eager', with xformers turned off.",
            ),
            sure(
                "Your setup doesn't support bf16",
                "Current CUDA Device does not support bfloat16",
                "Bfloat16 is only supported on GPUs with compute capability",
                "bf16 mixed precision requires PyTorch >= # and a supported device",
                "Type {bf16|fp16} is not supported",
                "Feature '{.bf16|cvt.bf16*|cvt with .bf16*}' requires .target sm_",
                "tf32 requires Ampere or a newer GPU arch",
                advice="bfloat16 and TF32 need an Ampere GPU or newer: use fp16 or float32, if torch sees the GPU.",
            ),
            sure(
                "type fp8e4nv not supported in this architecture",
                "fp8e4nv data type is not supported on CUDA arch",
                "is only supported on {GPUs|CUDA devices} with compute capability",
                "Device compute capability # or higher required for FP8",
                "which is too old to be supported by the triton GPU compiler",
                "is not supported for the current GPU. Minimum capability",
                "Attempting to use hipBLASLt on a unsupported architecture",
                "RTX 4000 series doesn't support faster communication",
                "is for {sm#|sm#-sm#}, but was built for sm",
            ),
            likely(
                "requires a GPU with compute capability",
                "requires .target sm_# or higher",
                "{no kernel found to launch|cublasLt ran into an error}",
                "cuBLAS Error: the requested functionality is not supported",
                "MetalPerformanceShaders...{failed assertion|error: }",
                "{MPSNDArray|MPSGraph}*.mm:#: failed assertion",
                "{CUDA|HIP} error: {operation not supported|the operation cannot be performed in the present state}",
                "{CUBLAS|HIPBLAS|CUSPARSE}_STATUS_{NOT_SUPPORTED|ARCH_MISMATCH}",
                "Could not run '*' with arguments from the '{CPU|SparseCUDA|SparseCPU|QuantizedCPU|XPU}' backend",
                note="The op has no implementation for this device with these inputs.",
            ),
            likely(
                "Windows not yet supported for torch.compile",
                "No module named '{fcntl|resource|pwd|termios}'",
                "{cannot find context for 'fork'|module 'signal' has no attribute 'SIG}",
                line=r"Windows|named .(fcntl|resource|pwd|termios)\W*$|fork|signal",
                advice="This does not exist on Windows: run under WSL or Linux.",
            ),
        ),
        advice=("Turn off the option that asks for this op or dtype, or run on a device that supports it.",),
        follows=("cpu-only-build", "no-gpu-visible", "driver-too-old", "driver-mismatch", "library-mismatch"),
    ),
    Cause(
        name="more-ranks-than-gpus",
        title="more ranks than GPUs",
        patterns=(
            sure(
                "{Duplicate GPU detected|Multiple Ranks are using the same GPU}",
                "device_id cuda:# is out of range. Please use a device index less than",
                "No slot '#' specified on host",
                "Total available GPUs # is less than total desired GPUs",
                "number of required GPUs exceeds the total number of available GPUs",
                "is larger than the number of available GPUs",
            ),
            sure("But your machine only has", line=r"only has: \[\d"),
            sure("invalid device ordinal", near=_RANKS, unless="NCCL WARN"),
            sure("invalid device ordinal", line=r"\[rank[1-9]"),
            likely(
                "device >= 0 && device < num_gpus",
                "AssertionError: Invalid device id",
                "No available node types can fulfill resource request",
                "There are not enough slots available in the system to satisfy",
                note="The GPU that was asked for is not among those that this process may use.",
            ),
        ),
        advice=(
            "Start at most one process for each visible GPU: compare --nproc-per-node, or the configured devices, with "
            "torch.cuda.device_count() and CUDA_VISIBLE_DEVICES.",
            "If there are enough, have each rank call torch.cuda.set_device(int(os.environ['LOCAL_RANK'])) first.",
        ),
    ),
    Cause(
        name="interconnect-failed",
        title="a link between GPUs failed",
        patterns=(
            sure(
                "Failed to bind NVLink SHARP (NVLS) Multicast memory",
                "transport/nvls.cc:# NCCL WARN Cuda failure",
                unless="system not yet initialized",
                advice="NCCL_NVLS_ENABLE=0 avoids NVSwitch multicast. For a cure, have the node's GPUs reset and its "
                "Fabric Manager (nvidia-fabricmanager) restarted.",
            ),
            sure(
                "peer access is not supported between these two devices",
                "peer mapping resources exhausted",
                "hipIpcGetMemHandle failed",
                advice="Try NCCL_P2P_DISABLE=1, at some cost in speed.",
            ),
            likely(
                "Call to ibv_{reg_mr|reg_mr_iova2|create_qp|create_cq|modify_qp|open_device} failed",
                "NCCL WARN NET/OFI {Request completed with error|Unable to register memory}",
                "{NCCL WARN Could not find NET with id|Last error: NET/IB : No device found}",
                note="NCCL could not use InfiniBand, RoCE or EFA.",
                advice="Lift the limit on locked memory (docker run --ulimit memlock=-1), and check `ibstat` and "
                "NCCL_IB_HCA. NCCL_IB_DISABLE=1 falls back to TCP.",
            ),
        ),
        advice=("Run nccl-tests on these nodes with NCCL_DEBUG=INFO, and show the output to their administrator.",),
        follows=("hardware-fault", "driver-mismatch"),
        retryable=True,
    ),
)
