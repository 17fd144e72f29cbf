import pytest
from doctor.samples import collect_env, diagnosed

from relight.diagnose.doctor.extensions import KNOWN_EXTENSIONS
from relight.diagnose.doctor.load_errors import LOAD_ERRORS, load_failure
from relight.diagnose.doctor.pasted.report import read_report
from relight.report.doctor import diagnosis_text

HEALTHY = collect_env("NVIDIA L4", available=True)
NOT_IMPORTED = collect_env("NVIDIA L4", torch="N/A", cuda="N/A", available="N/A")
SITE = "/srv/env/lib/python3.11/site-packages"
MISSING = "cannot open shared object file: No such file or directory"

# For each kind of error: the package that raises it, the error, and words of the cure.
ERRORS = {
    "mkl-too-new": ("torch", "libtorch_cpu.so: undefined symbol: iJIT_IsProfilingActive", "mkl<2024.1"),
    "mkl-missing": ("torch", f"libmkl_core.so.1: {MISSING}", "conda install"),
    "static-tls": ("torch", "libgomp-1a2b.so.1: cannot allocate memory in static TLS block", "LD_PRELOAD"),
    "executable-stack": ("torch", "libtorch_cpu.so: cannot enable executable stack as shared object", "patchelf"),
    "old-libstdc++": ("fastops", "libstdc++.so.6: version `GLIBCXX_3.4.30' not found", "libstdcxx-ng"),
    "old-glibc": ("fastops", "libc.so.6: version `GLIBC_2.34' not found", "container"),
    "numpy-2": ("torch", "Failed to initialize NumPy: _ARRAY_API not found", "numpy<2"),
    "no-driver-library": ("fastops", f"libcuda.so.1: {MISSING}", "--gpus all"),
    "no-driver-link": ("torch", f"libcuda.so: {MISSING}", "/usr/lib/wsl/lib"),
    "other-cudnn": ("torch", "cuDNN version incompatibility: compiled against (9, 1, 0)", "LD_LIBRARY_PATH"),
    "other-toolkit": (
        "fastops",
        "The detected CUDA version (11.2) mismatches the version that was used to compile PyTorch (12.4).",
        "CUDA_HOME",
    ),
    "other-triton": ("torch", "cannot import name 'a_key' from 'triton.compiler'", "torch==2.6.0 --force-reinstall"),
    "damaged-file": ("torch", "libtorch_cuda.so: file too short", "torch==2.6.0 --force-reinstall"),
    "half-installed": ("torch", "No module named 'torch._C'", "another folder"),
    "extension-for-other-torch": ("fastops", "_C.so: undefined symbol: _ZNK2at6Tensor3dimEv", "Rebuild fastops"),
    "extension-for-other-cuda": ("torch_sparse", f"libcusparse.so.11: {MISSING}", "torch-2.6.0+cu124.html"),
    "extension-not-loaded": ("mmcv", "DLL load failed while importing _ext: not found.", "mim install"),
    "other-library-loaded": ("torch", "libtorch_cuda.so: undefined symbol: ncclCommSplit", "env -u LD_LIBRARY_PATH"),
    "library-of-torch-missing": ("torch", f"libcupti.so.12: {MISSING}", "torch==2.6.0 --force-reinstall"),
    "windows-dll": ("torch", '[WinError 1114] It failed. Error loading "c10.dll"', "Visual C++"),
    "illegal-instruction": ("torch", "Illegal instruction", "OPENBLAS_CORETYPE"),
    "dependency-missing": ("torch", "No module named 'sympy'", "pip check"),
    "system-library-missing": ("torch", f"libopenblas.so.0: {MISSING}", "package of that library"),
}


def traceback(package, error):
    return (
        f'Traceback (most recent call last):\n  File "train.py", line 1, in <module>\n    import {package}\n'
        f'  File "{SITE}/{package}/__init__.py", line 9, in <module>\n    _load()\n'
        f'  File "{SITE}/torch/_ops.py", line 7, in load_library\n    ctypes.CDLL(path)\n{error}\n'
    )


@pytest.mark.parametrize("kind", LOAD_ERRORS, ids=lambda kind: kind.name)
@pytest.mark.parametrize("newline", ["\n", " ", "\n[rank3]: "])
def test_every_kind_of_error_gets_its_cure(kind, newline):
    package, error, cure = ERRORS[kind.name]
    assert load_failure(package, error).kind is kind
    diagnosis = diagnosed((traceback(package, f"ImportError: {error}") + HEALTHY).replace("\n", newline))
    assert [failure.kind for failure in diagnosis.environment.load_failures] == [kind]
    assert diagnosis.verdict == kind.cause
    assert cure in "\n".join(diagnosis.advice)


@pytest.mark.parametrize("known", KNOWN_EXTENSIONS, ids=lambda known: known.name)
def test_every_known_extension_is_named_from_its_path(known):
    path = f"/work/{known.name.replace('-', '_')}/_C.abi3.so"
    diagnosis = diagnosed(f"{HEALTHY}ImportError: {path}: undefined symbol: _ZN3c104warnEv")
    assert (diagnosis.verdict, diagnosis.environment.load_failures[0].package) == ("library-mismatch", known.name)
    assert len(diagnosis.advice) == 1
    assert known.name in diagnosis.advice[0]


@pytest.mark.parametrize(
    ("text", "package"),
    [
        ("ModuleNotFoundError: No module named 'cv2'", None),
        (traceback("cv2", f"ImportError: libGL.so.1: {MISSING}"), "cv2"),
        (traceback("fastops", f"OSError: libtorchish.so: {MISSING}"), "fastops"),
        (traceback("torch", "AttributeError: module 'x' has no attribute 'y'"), "torch"),
        (">>> import torch\nTraceback (most recent call last):\nKeyError: 'HOME'", "torch"),
        ('$ python -c "import torch"\nSegmentation fault (core dumped)', "torch"),
    ],
)
def test_an_import_that_fails_in_an_unknown_way_is_not_ok(text, package):
    diagnosis = diagnosed(HEALTHY + text)
    assert (diagnosis.verdict, diagnosis.environment.load_failures[0].package) == ("unknown", package)
    assert diagnosis_text(diagnosis).startswith("relight: an import fails")


@pytest.mark.parametrize(
    "text",
    [
        "try:\n    import apex\nexcept ImportError: pass",
        f"Could not load dynamic library 'libnvinfer.so.7'; dlerror: libnvinfer.so.7: {MISSING}",
        'import torch\nx = f()\nTraceback (most recent call last):\n File "a.py", line 2, in f\nValueError: shape',
        "[pip3] flash_attn==2.7.4+cu12torch2.6cxx11abiFALSE\n[pip3] torch-scatter==2.1.2+pt26cu124",
        "pip install torch-scatter==2.1.2+pt20cu118",
    ],
)
def test_what_only_looks_like_a_failed_import_stays_ok(text):
    assert diagnosed(HEALTHY + text).verdict == "ok"


@pytest.mark.parametrize(
    ("text", "series"),
    [
        ("[pip3] flash_attn==2.6.3+cu123torch2.4cxx11abiFALSE", "2.4"),
        ("torch_cluster    1.6.3+pt113cu117", "1.13"),
        ("fastops 1.2.0 requires torch==2.3.1, but you have torch 2.6.0+cu124 which is incompatible.", "2.3"),
    ],
)
def test_an_extension_that_names_another_torch(text, series):
    diagnosis = diagnosed(HEALTHY + text)
    assert diagnosis.verdict == "library-mismatch"
    assert f"was built for torch {series}, not for torch 2.6.0" in diagnosis_text(diagnosis)


def test_an_extension_is_fitted_to_the_torch_that_is_recommended():
    diagnosis = diagnosed(collect_env("NVIDIA B200", driver="580.82.07", pyg_lib="0.4.0+pt24cu121"))
    assert (diagnosis.verdict, diagnosis.recommend.torch) == ("no-kernel-image", "2.16.0")
    assert "torch-2.16.0+cu132.html" in diagnosis.advice[1]


@pytest.mark.parametrize(
    ("listed", "backend"),
    [
        ("[pip3] torch==2.4.1", None),
        ("[pip3] torch==2.4.1+cu118", "cuda"),
        ("[conda] pytorch 2.4.1 py3.11_cuda12.4_cudnn9.1.0_0 pytorch", "cuda"),
        ("[conda] pytorch 2.4.1 cuda120_py311h1a2b_300 conda-forge", "cuda"),
        ("[conda] pytorch 2.4.1 cpu_mkl_py311h1a2b_100 conda-forge", "cpu"),
    ],
)
def test_a_torch_that_collect_env_cannot_import_is_a_cpu_build_only_if_its_name_says_so(listed, backend):
    assert read_report(NOT_IMPORTED + listed).torch.backend == backend
    diagnosis = diagnosed(NOT_IMPORTED + listed)
    assert diagnosis.verdict == ("cpu-only-build" if backend == "cpu" else "unknown")
    assert '-c "import torch"' in diagnosis.advice[0]
