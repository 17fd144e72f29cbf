"""Causes in what the machine provides: memory, disk and sound hardware."""

from relight.incidents.causes.schema import Cause, likely, sure

_SHARED_WITH_ENGINE = (
    "The inference engine shares the GPU with training: lower its gpu_memory_utilization (SGLang: "
    "mem_fraction_static), or offload the trainer's weights and optimizer while it generates."
)
_SIGKILL = "SIGKILL usually comes from the kernel when memory runs out; `dmesg -T` or `sacct` would confirm it."
_SIGBUS = "In training, a bus error usually means that /dev/shm is full; `df -h /dev/shm` would confirm it."

ROWS = (
    Cause(
        name="hardware-fault",
        title="hardware fault",
        patterns=(
            sure(
                "uncorrectable {ECC|NVLink} error",
                "{cudaErrorECCUncorrectable|CUDA_ERROR_ECC_UNCORRECTABLE|cudaErrorNvlinkUncorrectable}",
                "has fallen off the bus",
                "{GPU is lost|GPU requires reset|NVMLError_GpuIsLost}",
                "Unable to determine the device handle for GPU",
                "Invalid access of peer GPU memory over nvlink or a hardware error",
                "An uncorrectable double bit error",
                "HW Exception by GPU node",
                "amdgpu: GPU reset begin",
                "RmInitAdapter failed",
                "{Contained|Uncontained} ECC error",
                "DUE TO NODE FAILURE",
                "DUE TO UNCORRECTABLE MEMORY ERROR",
                "srun: error: Node failure on",
                in_warnings=True,
            ),
            sure(
                "Xid",
                line=r"^(?!.*Nonfatal).*\bXid(?: \([^)]*\))?:? (48|6[1-4]|74|79|9[245]|119|120|14[0359])\b",
                in_warnings=True,
            ),
            likely("NET/IB : Got async event : {port error|local catastrophic}", "NET/IB ...async fatal event"),
        ),
        advice=(
            "Run on another GPU or node, and tell whoever looks after this one.",
            "Send them the Xid lines of `dmesg -T`, and the output of `nvidia-smi -q -d ECC`.",
        ),
        retryable=True,
    ),
    Cause(
        name="gpu-out-of-memory",
        title="GPU out of memory",
        patterns=(
            sure(
                "{CUDA|HIP|XPU|NPU|GPU|MPS backend} {error:|} out of memory",
                "{cuda|hip} {runtime error|failure} {(2)|} out of memory",
                "{THCudaCheck FAIL...error=2|Triton Error [*]|CUDA driver error|Error 2}: out of memory",
                "out of memory. Tried to allocate",
                "{torch|torch.cuda|cupy.cuda.memory}.OutOfMemoryError",
                "{cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY|hipErrorOutOfMemory}",
                "Allocation on device # would exceed allowed memory",
                "has a total {capacity|capacty} of * of which",
                "total capacity; * already allocated",
                "Failed to CUDA {calloc|malloc}",
                "cudaMalloc failed: out of memory",
                "Error out of memory at line # in file",
                "No executable batch size found",
                "{Cuda|HIP} failure {2|} 'out of memory'",
                "Insufficient Memory (#:kIOGPUCommandBufferCallbackErrorOutOfMemory",
                "UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY",
            ),
            sure(
                "No available memory for the cache blocks",
                "KV cache is needed, which is larger than the available KV cache memory",
                "is larger than the maximum number of tokens that can be stored in KV cache",
                "Not enough memory. Please try to increase --mem-fraction-static",
                advice="The inference engine has no room for its cache: raise gpu_memory_utilization, or lower "
                "max_model_len.",
            ),
            sure("on startup is less than desired GPU memory utilization", advice=_SHARED_WITH_ENGINE),
            sure(
                "{CUDA|HIP} {error:|} out of memory",
                near="cumem_allocator|vllm/|sglang/|torch_memory_saver",
                advice=_SHARED_WITH_ENGINE,
            ),
            sure(
                "Some modules are dispatched on the CPU or the disk",
                advice="The quantized weights alone do not fit: free the GPU, or use a smaller model or more GPUs.",
            ),
            likely(
                "cuda execution failed with error 2", line=r"error 2\b", note="CUDA's error 2 is a failed allocation."
            ),
            likely("OutOfMemoryError Traceback", note="The notebook's output breaks off before the message."),
            likely(
                "NVML_SUCCESS == r INTERNAL ASSERT FAILED at ...CUDACachingAllocator",
                "RuntimeError: Invalid buffer size: #",
                note="On a MIG slice or on MPS, an allocation that is too large fails like this.",
            ),
            likely(
                "{CUBLAS|CUDNN|CUSPARSE|HIPBLAS}_STATUS_ALLOC_FAILED",
                "CUFFT_ALLOC_FAILED",
                "CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate",
                "Unable to find a valid cuDNN algorithm to run convolution",
                "HSA_STATUS_ERROR_OUT_OF_RESOURCES",
                "miopenStatusAllocFailed",
                note="A GPU library could not get its workspace. An earlier assert in a kernel can look the same.",
            ),
            likely("You are trying to offload the whole model to the disk", note="The weights fit in no memory."),
        ),
        advice=(
            "Use a smaller batch, and accumulate gradients to keep the same effective size.",
            "Evaluate under torch.no_grad(), and keep loss.item() rather than the loss tensor.",
        ),
        retryable=True,
        out_of_memory=True,
    ),
    Cause(
        name="shared-memory-full",
        title="shared memory is full",
        patterns=(
            sure(
                "{out of|insufficient} shared memory",
                "unable to {write to|resize} file <{|/}torch_",
                "unable to allocate shared memory",
                "Couldn't allocate shared memory segment",
                "Couldn't open shared file mapping...error code: <1455>",
                "failed to extend /dev/shm",
                "Error while {creating|attaching to} shared memory segment",
                "Call to posix_fallocate failed : No space left",
                "No space left on device: '/dev/shm",
                unless="out of resource|triton",  # a kernel's shared memory is another thing
            ),
            sure("No space left on device", near="SemLock|_share_fd_|_share_filename_|_new_shared|shared_memory.py"),
            likely(
                "killed by signal: Bus error",
                "unable to open shared memory object",
                "unable to mmap # bytes from file </torch_",
                "{Signal 7 (SIGBUS)|with signal SIGBUS|Signals.SIGBUS|Bus error (core dumped)|Caught signal 7 (Bus}",
                "Fatal Python error: Bus error",
                unless="Too many open files",
                note=_SIGBUS,
            ),
            likely("{exitcode|return code} 7", line=r"(exitcode|return code)\W{1,9}-7\b", note=_SIGBUS),
        ),
        advice=(
            "Enlarge /dev/shm: docker run --shm-size=8g, or in Kubernetes mount an emptyDir with medium: Memory.",
            "Or use fewer DataLoader workers; num_workers=0 needs no shared memory.",
        ),
        retryable=True,
    ),
    Cause(
        name="host-out-of-memory",
        title="host out of memory",
        patterns=(
            sure(
                "DefaultCPUAllocator: {can't allocate|not enough} memory",
                "not enough memory: you tried to allocate",
                "std::bad_alloc",
                "memory allocation of # bytes failed",
                "{ArrowMemoryError|OpenBLAS error: Memory allocation|Fatal Python error: out of memory}",
                "Insufficient memory) Failed to allocate",
                "More than #% of the memory on node",
                "Cannot allocate memory",
                "Unable to allocate * for an array",
                "The paging file is too small",
                "WinError {1455|1450}",
                "Detected # oom-kill event",
                "killed by the cgroup out-of-memory handler",
                "have been OOM Killed",
                "{task|tasks} #: Out Of Memory",
                "Exceeded {job|step} memory limit",
                "exceeded memory limit (#), being killed",
                "out of memory: Kill{ed|} process",
                "invoked oom-killer",
                "oom-kill:constraint",
                "TERM_MEMLIMIT",
                "PBS: job killed: {mem|vmem}",
                "due to {the node running low on memory|memory pressure (OOM)}",
                "crashed after using all available RAM",
                "tried to allocate more memory than is available",
                unless="static TLS",
            ),
            sure("MemoryError", line=r"(\b|_Array)MemoryError(:|\W*$)"),
            sure("OOMKilled", line=r"OOMKilled(?!\W*false)"),
            sure("OUT_OF_ME", line=r"(?<!\w)OUT_OF_ME(\+|MORY\b)"),
            likely(
                "killed by signal: Killed",
                "A process in the process pool was terminated abruptly",
                "One of the subprocesses has abruptly died during map operation",
                "{Signal 9 (SIGKILL)|with signal SIGKILL|Signals.SIGKILL|signal 9 (Killed)}",
                "{exit code|exit status|exited with code|exitcode} 137",
                note=_SIGKILL,
            ),
            likely("{exit|return|with} code 9", line=r"(exit|return|with) ?code\W{1,9}-9\b", note=_SIGKILL),
            likely(
                "Killed",
                line=r"(?m)(^|[\])\d]\s*|: )Killed(: 9)?\W*$|\d Killed\s+\S|\]\+? +Killed\s|\bkilled {2,}\w",
                note=_SIGKILL,
            ),
        ),
        advice=(
            "Use fewer DataLoader workers, each of which may copy the dataset, or a smaller batch.",
            "Ask for more memory (--memory, or Slurm's --mem), "
            "and load a large checkpoint with mmap=True, not once for each rank.",
        ),
        follows=("shared-memory-full",),
        retryable=True,
        out_of_memory=True,
    ),
    Cause(
        name="too-many-threads",
        title="no more threads or processes",
        patterns=(
            likely(
                "{can't start new thread|pthread_create failed|libgomp: Thread creation failed}",
                "fork: {|retry:} Resource temporarily unavailable",
                "ThreadPoolBuildError...Resource temporarily unavailable",
                "{os.fork() BlockingIOError|RuntimeError: Resource temporarily unavailable}",
                unless="interpreter shutdown",
                note="The limit on processes has been reached, or memory is short.",
            ),
        ),
        advice=(
            "Use fewer workers, and set OMP_NUM_THREADS=1; or raise `ulimit -u` and the container's --pids-limit.",
        ),
        retryable=True,
    ),
    Cause(
        name="memory-leak",
        title="memory leak",
        advice=("Keep loss.item() or tensor.detach() across steps, never a tensor that holds its graph.",),
    ),
    Cause(
        name="disk-full",
        title="disk full",
        patterns=(
            sure(
                "No space left on device",
                "Disk quota exceeded",
                "There is not enough space on the disk",
                "{OSError: Not enough disk space|database or disk is full|kind: StorageFull}",
                "{OSError|IOError}: [Errno {28|122}]",
                "No usable temporary directory found",
                "low on resource: ephemeral-storage",
                unless="inotify",
            ),
            likely(
                "PytorchStreamWriter failed writing",
                "unexpected pos # vs #",
                "write(): fd # failed with",
                "basic_ios::clear: iostream error",
                "OSError: # requested and # written",
                note="A write failed part-way, which is what a full disk or quota does to torch.save.",
            ),
            likely("{OutOfDiskError|Local disk is full}"),
        ),
        advice=(
            "Free some space, or write to another disk: see `df -h`, `df -i` and `quota` for that folder and TMPDIR.",
            "Do not resume from a checkpoint that was being written: it is cut short.",
        ),
        follows=("shared-memory-full",),
    ),
)
