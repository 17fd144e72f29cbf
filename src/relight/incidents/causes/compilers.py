"""Causes in building and launching kernels at run time: extensions, Triton and torch.compile."""

from relight.incidents.causes.schema import Cause, likely, sure, weak

_CACHES = ".triton/|triton/cache|triton_cache|triton/runtime/cache|torchinductor|torch_extensions|torch_compile_cache"
_CACHE_CODE = "triton/compiler/compiler.py|_inductor/codecache.py|triton/runtime/build.py|triton/runtime/cache.py"
_NO_SUCH_FILE = "No such file or directory"

ROWS = (
    Cause(
        name="build-tools-missing",
        title="a compiler or its headers are missing",
        patterns=(
            sure(
                "Failed to find {C|C++} compiler",
                "No working C++ compiler found",
                "Compiler: * is not found",
                "Command '['{which|where}', '{c++|g++|cl}']' returned non-zero",
                "command '{gcc|g++|cc|c++|x86_64-linux-gnu-gcc|aarch64-linux-gnu-gcc}' failed: " + _NO_SUCH_FILE,
                "{cannot execute|error trying to exec} 'cc1{|plus}'",
                "Microsoft Visual C++ # or greater is required",
                "No CMAKE_{C|CXX}_COMPILER could be found",
                "fatal error: {stdlib|stdio|omp|crypt}.h: " + _NO_SUCH_FILE,
                "You're trying to build PyTorch with a too old version of GCC",
                "unsupported GNU version! gcc versions later than",
            ),
            sure(
                _NO_SUCH_FILE,
                "not found",
                line=r"directory: '(?:[^']*/)?(?:gcc|g\+\+|cc|c\+\+|clang|c?make)'"
                r"|\b(?:gcc|g\+\+|c\+\+|cmake|python3-config): (?:(?:[Cc]ommand )?not found|No such file)",
            ),
            sure(
                "Python.h: " + _NO_SUCH_FILE,
                "{'Python.h' file|include file 'Python.h'} not found",
                "Cannot open include file: 'Python.h'",
                advice="Install the headers of this Python: `apt install python3-dev`, or python3.X-dev for another.",
            ),
            sure(
                "Ninja is required to load C++ extensions",
                "due to ninja not being installed",
                _NO_SUCH_FILE + ": 'ninja'",
                advice="Run `pip install ninja`, and put the environment's bin folder on PATH.",
            ),
            sure(
                "{CUDA_HOME|ROCM_HOME} {environment variable is not set|does not exist}",
                _NO_SUCH_FILE + ": '{|*bin/}nvcc'",
                "nvcc: {|command} not found",
                "{nvcc not found at|Could not find nvcc|Cannot find ptxas|No CMAKE_CUDA_COMPILER could be found}",
                "fatal error: {cuda|cuda_runtime|cuda_runtime_api|cuda_fp16|cusparse|cublas_v2|cudnn|nccl}.h: No such",
                "{ld|ld.gold}: cannot find -l{cudart|curand|cublas}",
                advice="Install the CUDA toolkit of torch's CUDA version, or use a -devel image, and set CUDA_HOME.",
            ),
            sure(
                "libcuda.so cannot found",
                "{ld|ld.gold}: cannot find -lcuda",
                unless="lcudart",
                advice="The linker needs libcuda.so: add its folder, or the toolkit's lib64/stubs, to LIBRARY_PATH.",
            ),
            likely(
                "returned non-zero exit status",
                line=r"Command .*\b(?:gcc|cc|clang)(?:\.exe)?'.*(?:main|cuda_utils|launcher|hip_utils)\.c'",
                note="Triton could not build its launcher. The compiler's own message, further up, says why.",
                advice="Most often Python.h or libcuda.so is missing: install python3-dev, and check LIBRARY_PATH.",
            ),
            weak(
                "{ld|ld.gold}: cannot find -l", line=r"cannot find -l(?!aio|cufile)", note="The linker lacks a library."
            ),
            likely(
                "cannot find -laio",
                near="Error building extension|Unable to JIT load",
                advice="Install libaio's headers: `apt install libaio-dev`.",
            ),
        ),
        advice=(
            "Kernels are compiled at run time, so install a compiler where the job runs: `apt install build-essential` "
            "brings gcc and g++. CC and CXX choose another.",
            "Or avoid the build: install a prebuilt wheel, or turn torch.compile off with TORCHDYNAMO_DISABLE=1.",
        ),
    ),
    Cause(
        name="kernel-resources",
        title="a kernel needs more than this GPU has",
        patterns=(
            sure(
                "out of resource: {shared memory|threads|tensor memory|registers|triton_}",
                "out of resource: ...Hardware limit",
                "too many resources requested for launch",
                "{cudaErrorLaunchOutOfResources|CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES|hipErrorLaunchOutOfResources}",
                "uses too much shared data",
                "Kernel requires # bytes of shared memory",
                "exceeds triton maximum tensor numel",
                "exceeds the {recommended Triton|maximum CUDA} blocksize",
                unless="Ignoring this choice",  # an autotuner tries the next one
            ),
            likely(
                "{canUse32BitIndexMath|must fit into 32-bit index math|less than INT_MAX elements}",
                advice="The tensor has more than 2**31 elements: use a smaller batch, or split the call.",
            ),
            likely(
                "{CUDA|HIP} error: invalid configuration argument",
                note="The launch had too many blocks or threads, or none.",
                advice="Look for an empty tensor, or a batch dimension above 65,535, and split that.",
            ),
        ),
        advice=(
            "The limit is that of one kernel, and free GPU memory does not help: lower its block sizes, num_stages or "
            "num_warps (for flex_attention, in kernel_options).",
            "Or use 16-bit inputs, a smaller head dimension, or the implementation without that kernel.",
        ),
    ),
    Cause(
        name="shared-compile-cache",
        title="processes collide in a compile cache",
        patterns=(
            sure("{Stale file handle|Text file busy|Device or resource busy}", near=f"{_CACHES}|{_CACHE_CODE}"),
            likely(
                _NO_SUCH_FILE,
                "{file too short|invalid ELF header|Directory not empty|File exists}",
                line=r"^(?!.*\bdf: ).*(?:Error|Exception)\b.*"
                r"(?:\.triton[/\\]|triton.?cache|torchinductor|torch_compile_cache|torch_extensions\S*lock)",
                unless="Command",
                note="A file of the cache changed under this process, as happens when ranks share it.",
            ),
            likely(
                "{JSONDecodeError|Ran out of input|pickle data was truncated}",
                raised=True,
                raised_in=r"json[/\\]decoder|triton|_inductor",
                near=_CACHE_CODE,
                note="A file of the cache was read while another process wrote it.",
            ),
            likely(
                "MIOpen...{unable to open database file|database is locked|readonly database|disk I/O error}",
                advice="For MIOpen, set MIOPEN_USER_DB_PATH and MIOPEN_CUSTOM_CACHE_DIR to a local folder.",
            ),
        ),
        advice=(
            "Put TRITON_CACHE_DIR, TORCHINDUCTOR_CACHE_DIR and TORCH_EXTENSIONS_DIR on a disk that is local to the "
            "node, with a folder for each rank, and not in a shared home.",
            "Delete the old cache while no job runs: it may hold half-written files.",
        ),
        retryable=True,
    ),
    Cause(
        name="compile-failed",
        title="a kernel or a graph did not compile",
        patterns=(
            likely(
                "{BackendCompilerFailed|InductorError|LoweringException|CppCompileError|InternalTorchDynamoError}:",
                "torch._dynamo.exc.{Unsupported|UserError|TorchRuntimeError|FailOnRecompileLimitHit}",
                "{RecompileLimitExceeded|GuardOnDataDependentSymNode|ConstraintViolationError}:",
                advice="Run with TORCHDYNAMO_DISABLE=1: if that works, leave this part uncompiled with "
                "torch.compiler.disable.",
            ),
            sure(
                "accessing tensor output of CUDAGraphs that has been overwritten",
                advice="Clone the output before the next call, or compile without mode='reduce-overhead'.",
            ),
            likely(
                "{CompilationError: at #|PassManager::run failed|PTXASError|Internal Triton PTX codegen error}",
                "{MIOpen Error ...Code object build failed|HIPRTC_ERROR_COMPILATION|nvrtc: error}",
                unless="failed to open",
                advice="Use the version of Triton or ROCm that this torch was released with.",
            ),
            likely(
                "Error {building extension|compiling objects for extension}",
                "Command '['ninja', '-v'*]' returned non-zero",
                "{Failed building wheel for|Unable to JIT load the}",
                advice="Check that nvcc has torch's CUDA version and supports this gcc, and build again from clean.",
            ),
            likely(
                "{LLVM ERROR|Failed to emit LLVM IR|ptxas fatal}",
                "{mlir::|llvm::}",
                line=r"LLVM (ERROR|IR)|ptxas fatal|(mlir|llvm)::.*: Assertion",
                advice="Triton's compiler crashed: use the version of Triton that this torch was released with.",
            ),
            likely(
                "ninja: build stopped: subcommand failed",
                "{error|errors} detected in the compilation of",
                "error: command '...{gcc|g++|c++|nvcc|clang|cl.exe}' failed with exit",
                "{Failed to build installable wheels for|Could not build wheels for|nvcc fatal}",
                "object has no attribute 'ds_opt_adam'",
            ),
            likely(
                "cannot open shared object file",
                "DLL load failed while importing {upfirdn2d_plugin|bias_act_plugin|fused_adam|cpu_adam}",
                line=r"torch_extensions|DLL",
                note="An extension that is built at run time is not there, so its build has failed.",
            ),
            weak("error:", line=r"\.(?:c|cc|cpp|cu|cuh|h|hpp|hip)(?::\d+:\d+|\(\d+\)): (?:fatal )?error[: ]"),
            weak("{metadata-generation-failed|did not run successfully. exit code}"),
        ),
        advice=("The compiler's first error, in or above this message, says what it could not handle.",),
        follows=(
            "build-tools-missing",
            "shared-compile-cache",
            "library-mismatch",
            "version-conflict",
            "missing-package",
            "unsupported-on-device",
        ),
    ),
)
