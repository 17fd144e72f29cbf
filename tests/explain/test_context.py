"""Messages whose cause or advice depends on where they were raised, and logs whose figures are the only sign."""

import pytest

from relight.diagnose.logs.explain import explain_text
from relight.incidents.exceptions import incident_of_exception
from support.logs import MESSAGES, OUT_OF_MEMORY, PEER_CLOSED, PROGRESS, on_rank, raised_in, traceback

KEYWORD = "TypeError: step() got an unexpected keyword argument 'scale'"
ZIP = "RuntimeError: PytorchStreamReader failed reading zip archive"
ORDINAL = "RuntimeError: CUDA error: invalid device ordinal"
REFUSED = "requests.exceptions.ConnectionError: HTTPConnectionPool(host='{}'): Max retries exceeded with url: /a"
NO_FILE = "FileNotFoundError: [Errno 2] No such file or directory: '{}'"
WEIGHTS_ONLY = "UnpicklingError: Weights only load failed.\nWeightsUnpickler error: Unsupported operand {}"
OLD_GPU = "cuda/__init__.py:9: UserWarning:\n    Found GPU0 X which is of cuda capability 3.5.\n  warnings.warn(\n"
SAMPLING = MESSAGES["probability-out-of-range"]

CASES = {
    "a library calls another": (raised_in("peft/tuner.py", KEYWORD), "version-conflict", False),
    "the script calls itself": (traceback(KEYWORD), "exception", False),
    "a renamed option": (traceback(KEYWORD.replace("step", "SFTTrainer.__init__")), "version-conflict", False),
    "a library meets None": (
        raised_in("peft/tuner.py", "AttributeError: 'NoneType' object has no attribute 'to'"),
        "exception",
        False,
    ),
    "a module that has moved": ("ModuleNotFoundError: No module named 'timm.layers'", "version-conflict", False),
    "a package that is absent": ("ModuleNotFoundError: No module named 'timm'", "missing-package", False),
    "a minimum version": ("ImportError: Packing requires accelerate>=1.3. pip install it", "version-conflict", False),
    "torch and Triton": (
        raised_in("torch/_inductor/hints.py", "ImportError: cannot import name 'Hint' from 'triton.compiler'"),
        "library-mismatch",
        True,
    ),
    "a damaged file in a dataset": (raised_in("sets.py", ZIP, "__getitem__"), "corrupt-sample", True),
    "a damaged file elsewhere": (traceback(ZIP), "corrupt-checkpoint", True),
    "an empty checkpoint": (raised_in("torch/serialization.py", "EOFError"), "corrupt-checkpoint", True),
    "a pipe that closed after a worker's error": (
        raised_in("sets.py", "KeyError: 3", "__getitem__") + raised_in("connection.py", "EOFError", "_recv"),
        "exception",
        False,
    ),
    "an LFS pointer": (raised_in("torch/serialization.py", WEIGHTS_ONLY.format(118)), "corrupt-checkpoint", True),
    "a newer pickle": (raised_in("torch/serialization.py", WEIGHTS_ONLY.format(149)), "weights-only-load", True),
    "a rank without a GPU": (on_rank(2, traceback(ORDINAL)), "more-ranks-than-gpus", True),
    "a wrong GPU number": (traceback(ORDINAL), "no-gpu-visible", False),
    "the hub": (traceback(REFUSED.format("huggingface.co")), "download-failed", True),
    "a local server": (traceback(REFUSED.format("localhost")), "exception", False),
    "half a checkpoint": (traceback(NO_FILE.format("out/checkpoint-80/optimizer.pt")), "corrupt-checkpoint", False),
    "a cache entry": (traceback(NO_FILE.format("/nfs/.triton/cache/A/k.cubin")), "shared-compile-cache", False),
    "no nvcc": (traceback(NO_FILE.format("/usr/local/cuda/bin/nvcc")), "build-tools-missing", True),
    "a flat weight": (
        raised_in("deepspeed/engine.py", "RuntimeError: 'weight' must be 2-D"),
        "sharded-parameter",
        True,
    ),
    "sampling after NaN gradients": ("loss 0.3 | grad_norm nan\n" + traceback(SAMPLING), "non-finite", False),
    "a guess, and the ranks that lost it": (
        on_rank(0, PEER_CLOSED) + on_rank(1, traceback(MESSAGES["missing-file"])),
        "missing-file",
        False,
    ),
    "an error that was caught and printed": ("bad item: cannot identify image file", "corrupt-sample", False),
    "the same, and then a crash": ("bad item: cannot identify image file\n" + traceback(KEYWORD), "exception", False),
    "a warning alone": (OLD_GPU, "no-kernel-image", False),
    "a warning borne out": (OLD_GPU + traceback(MESSAGES["no-kernel-image"]), "no-kernel-image", True),
    "a warning, and another failure": (OLD_GPU + traceback(MESSAGES["missing-file"]), "missing-file", False),
    "a warning in a run that went on": (OLD_GPU + PROGRESS, None, False),
    "a warning in a run that finished": (OLD_GPU + "{'train_runtime': 12.5}", None, False),
    "a shell that goes on after a crash": (traceback(OUT_OF_MEMORY) + "Training finished", "gpu-out-of-memory", True),
    "a fallback of torch.compile": (
        "".join(f"W0301 04:00:01.5 9 frame.py:7] {line}\n" for line in traceback("KeyError: 3").splitlines()),
        None,
        False,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_context_decides_the_cause(case):
    log, cause, certain = CASES[case]
    found = explain_text(log)
    assert (found.cause, found.certain) == (cause, certain)


@pytest.mark.parametrize(
    ("log", "words"),
    [
        (raised_in("vllm/worker.py", OUT_OF_MEMORY), "gpu_memory_utilization"),
        (traceback(OUT_OF_MEMORY), "smaller batch"),
        ("SignalException: Process 9 got signal: 1", "tmux"),
        ("SignalException: Process 9 got signal: 15", "sacct"),
        ("RuntimeError: Error 802: system not yet initialized", "nvidia-fabricmanager"),
        (MESSAGES["build-tools-missing"], "python3-dev"),
        (MESSAGES["download-failed"], "HF_TOKEN"),
    ],
)
def test_the_wording_chooses_the_first_step(log, words):
    assert words in explain_text(log).advice[0]


def figures(*rows, more=""):
    return "".join(f"{{'loss': {loss}, 'grad_norm': {norm}, 'lr': {rate}{more}}}\n" for loss, norm, rate in rows)


FALLING = [(loss, 1.5, 3e-4) for loss in (2.5, 1.9, 1.2, 0.9, 0.8, 0.7)]
TRENDS = {
    "all zero": (figures(*[(0.0, 0.0, 3e-4)] * 5), "no-learning-signal"),
    "quoted figures": (figures(*[("'0'", "'0'", "'3e-4'")] * 5), "no-learning-signal"),
    "zero for a while": (figures(*[(0.0, 0.0, 3e-4)] * 5, *FALLING), None),
    "too few to tell": (figures(*FALLING, *[(0.0, 0.0, 3e-4)] * 4), None),
    "a policy's loss of zero": (figures(*[(0.0, 0.4, 3e-4)] * 9), None),
    "a loss that rounds to zero": ("loss 0.0002\nloss 0.0001\n" + "loss 0.0000\n" * 9, None),
    "gradients that stay NaN": (figures(*FALLING, *[(0.0, "nan", 3e-4)] * 5), "non-finite"),
    "a running mean that stays infinite": ("total_loss: 6.71 (inf)  lr: 0.0006\n" * 3, "non-finite"),
    "gradients that stay zero": (figures(*[(190.3, 0.0, 3e-4)] * 5), "no-learning-signal"),
    "a scaler's first overflows": (figures(*[(2.6, "nan", 0.0)] * 6, *FALLING), None),
    "a schedule that ran out": (figures(*FALLING, *[(0.7, 1.5, 0.0)] * 5), "learning-rate-zero"),
    "a rate printed too short": ("loss 0.7 lr 0.0001\n" + "loss 0.7 lr 0.0000\n" * 9, None),
    "a loss that blew up": (figures(*FALLING, *[(9.1, 80, 3e-4)] * 5), "divergence"),
    "a spike": (figures(*FALLING, *[(9.1, 80, 3e-4)] * 5, *FALLING), None),
    "a new fold": (figures(*FALLING, *[(2.4, 1.5, 3e-4)] * 5), None),
    "a policy's rising loss": (figures(*FALLING, *[(9.1, 80, 3e-4)] * 5, more=", 'reward': 0.4"), None),
}


@pytest.mark.parametrize("case", TRENDS)
def test_figures_that_stay_bad_are_a_guess(case):
    log, cause = TRENDS[case]
    found = explain_text(log)
    assert (found.cause, found.certain) == (cause, False)


def test_a_live_error_is_judged_with_its_frames():
    class Shards:
        def __getitem__(self, index):
            raise EOFError("Ran out of input")

    with pytest.raises(EOFError) as raised:
        Shards()[0]
    assert incident_of_exception(raised.value).cause == "corrupt-sample"


def test_a_live_guess_gives_advice_but_no_name():
    incident = incident_of_exception(ModuleNotFoundError("No module named 'timm'"))
    assert (incident.cause, incident.details) == ("exception", ["Probable cause: a package is missing."])
    assert "pip install" in incident.advice[0]
