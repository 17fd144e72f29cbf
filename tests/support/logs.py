"""Logs written for the tests of `relight explain`, in the forms that torch, NCCL, gloo and Slurm print."""

PROGRESS = "".join(f"step {step} | loss {3 / step:.4f} | lr 3.0e-04\n" for step in range(1, 6))
ASSERT = "Indexing.cu:1290: indexSelectLargeIndex: block: [4,0,0], thread: [9,0,0] Assertion `{}` failed."
INDEX_ASSERT = ASSERT.format("srcIndex < srcSelectDimSize")
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
PEER_CLOSED = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [192.0.2.7]:4100"
TIME_LIMIT = "slurmstepd: error: *** JOB 77 ON gpu4 CANCELLED AT 2025-03-01T04:00:00 DUE TO TIME LIMIT ***"


def watchdog(rank: int, call: str = "ALLREDUCE", sequence: int = 90) -> str:
    return (
        f"[Rank {rank}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={sequence}, OpType={call}, "
        "NumelIn=8, NumelOut=8, Timeout(ms)=600000) ran for 600041 milliseconds before timing out.\n"
    )


def raised_in(file: str, error: str, function: str = "call") -> str:
    """Return a traceback that goes from the script into this file of an installed package."""
    frame = f'  File "/env/lib/python3.11/site-packages/{file}", line 9, in {function}\n    go()\n'
    return traceback(frame + error)


def traceback(error: str, source: str = "loss = model(batch)") -> str:
    return (
        "Traceback (most recent call last):\n"
        '  File "train.py", line 40, in <module>\n'
        "    main()\n"
        '  File "train.py", line 22, in main\n'
        f"    {source}\n"
        '  File "/env/lib/python3.11/site-packages/torch/nn/modules/module.py", line 1750, in _call_impl\n'
        "    return forward_call(*args, **kwargs)\n"
        f"{error}\n"
    )


def on_rank(rank: int, text: str) -> str:
    return "".join(f"[rank{rank}]: {line}\n" for line in text.splitlines())


# One message for each cause. None stands for a cause that only figures or a live run show.
MESSAGES = {
    "label-out-of-range": ASSERT.format("t >= 0 && t < n_classes"),
    "index-out-of-range": "IndexError: index out of range in self",
    "probability-out-of-range": "RuntimeError: probability tensor contains either `inf`, `nan` or element < 0",
    "device-assert": "torch.AcceleratorError: CUDA error: device-side assert triggered",
    "illegal-memory-access": "RuntimeError: HIP error: an illegal memory access was encountered",
    "non-finite": "RuntimeError: Function 'SqrtBackward0' returned nan values in its 0th output.",
    "hardware-fault": "NVRM: Xid (PCI:0000:3b:00): 79, pid=0, GPU has fallen off the bus.",
    "gpu-out-of-memory": OUT_OF_MEMORY,
    "shared-memory-full": "RuntimeError: unable to write to file </torch_9_1_0>: No space left on device (28)",
    "host-out-of-memory": "slurmstepd: error: Detected 3 oom_kill events in StepId=77.0.",
    "memory-leak": None,
    "disk-full": "OSError: [Errno 122] Disk quota exceeded",
    "corrupt-checkpoint": "SafetensorError: Error while deserializing header: HeaderTooSmall",
    "no-kernel-image": "RuntimeError: CUDA error: no kernel image is available for execution on the device",
    "driver-too-old": "RuntimeError: The NVIDIA driver on your system is too old (found version 11040).",
    "driver-mismatch": "Failed to initialize NVML: Driver/library version mismatch",
    "cpu-only-build": "AssertionError: Torch not compiled with CUDA enabled",
    "no-gpu-visible": "RuntimeError: No HIP GPUs are available",
    "library-mismatch": "RuntimeError: operator torchvision::nms does not exist",
    "cuda-fork": "RuntimeError: Cannot re-initialize CUDA in forked subprocess.",
    "shape-mismatch": "RuntimeError: mat1 and mat2 shapes cannot be multiplied (8x10 and 12x4)",
    "device-mismatch": "RuntimeError: Input type (torch.HalfTensor) and weight type (torch.cuda.HalfTensor)",
    "dtype-mismatch": "RuntimeError: Input type (torch.cuda.HalfTensor) and weight type (torch.cuda.FloatTensor)",
    "ddp-unused-parameters": "RuntimeError: Expected to have finished reduction in the prior iteration",
    "collective-mismatch": "RuntimeError: Detected mismatch between collectives on ranks.",
    "rendezvous-failed": "DistStoreError: Timed out after 901 seconds waiting for clients. 3/4 clients joined.",
    "collective-timeout": watchdog(2).strip(),
    "peer-died": PEER_CLOSED,
    "unsupported-on-device": "RuntimeError: Current CUDA Device does not support bfloat16.",
    "more-ranks-than-gpus": "Duplicate GPU detected : rank 5 and rank 1 both on CUDA device 3b000",
    "interconnect-failed": "Failed to bind NVLink SHARP (NVLS) Multicast memory of size 4096 : CUDA error 2",
    "build-tools-missing": "/tmp/build/main.c:5:10: fatal error: Python.h: No such file or directory",
    "kernel-resources": "RuntimeError: CUDA error: too many resources requested for launch",
    "shared-compile-cache": "OSError: [Errno 116] Stale file handle: '/nfs/me/.triton/cache/AB/add.json'",
    "compile-failed": "RuntimeError: accessing tensor output of CUDAGraphs that has been overwritten",
    "corrupt-sample": "PIL.UnidentifiedImageError: cannot identify image file 'cats/17.jpg'",
    "empty-dataset": "ValueError: num_samples should be a positive integer value, but got num_samples=0",
    "image-tokens-truncated": "ValueError: Video features and video tokens do not match, tokens: 8, features: 12",
    "sequence-too-long": "NotImplementedError: sequence_length=700 is larger than max_length=512",
    "dataset-format": "ValueError: The model did not return a loss from the inputs",
    "batch-of-one": "ValueError: Expected more than 1 value per channel when training",
    "unpicklable-for-workers": "multiprocessing.pool.MaybeEncodingError: cannot pickle 'generator' object",
    "missing-main-guard": "An attempt has been made to start a new process before the current process has finished",
    "sharded-parameter": "RuntimeError: aten.add.Tensor: got mixed torch.Tensor and DTensor",
    "meta-tensor": "NotImplementedError: Cannot copy out of meta tensor; no data!",
    "weights-only-load": "_pickle.UnpicklingError: Weights only load failed.",
    "tied-weights-save": "RuntimeError: Some tensors share memory: [{'head.weight', 'words.weight'}]",
    "checkpoint-mismatch": "RuntimeError: Missing key in checkpoint state_dict: head.bias.",
    "in-place-autograd": "RuntimeError: a leaf Variable that requires grad is being used in an in-place operation.",
    "backward-twice": "RuntimeError: Trying to backward through the graph a second time",
    "loss-without-gradient": "RuntimeError: element 1 of tensors does not require grad",
    "recompute-mismatch": "CheckpointError: trying to save more tensors during recomputation",
    "fp16-weights-with-scaler": "ValueError: Attempting to unscale FP16 gradients.",
    "version-conflict": "ImportError: tokenizers<0.20 is required for a normal functioning of this module, but found",
    "missing-package": "ModuleNotFoundError: No module named 'flash_attn'",
    "too-many-open-files": "OSError: [Errno 24] Too many open files",
    "download-failed": "OSError: You are trying to access a gated repo.",
    "storage-error": "OSError: [Errno 116] Stale file handle",
    "permission-denied": "PermissionError: [Errno 13] Permission denied: '/.cache'",
    "missing-file": "FileNotFoundError: [Errno 2] No such file or directory: 'train.csv'",
    "text-encoding": "UnicodeDecodeError: 'charmap' codec can't decode byte 0x9d in position 7",
    "tokenizer-setup": "ValueError: Asking to pad but the tokenizer does not have a padding token.",
    "invalid-configuration": "train.py: error: unrecognized arguments: --epoch 3",
    "tracker-failed": "wandb.errors.UsageError: api_key not configured (no-tty).",
    "too-many-threads": "RuntimeError: can't start new thread",
    "unsaveable-state": "ValueError: You are trying to save a non contiguous tensor: `conv.weight`",
    "no-learning-signal": "ZeroDivisionError: All labels in your dataset are -100.",
    "learning-rate-zero": None,
    "not-in-optimizer": None,
    "no-gradient": None,
    "gradients-never-cleared": None,
    "updates-round-away": None,
    "replicas-drifted": None,
    "same-randomness-in-workers": None,
    "same-order-each-epoch": None,
    "left-in-eval-mode": None,
    "divergence": None,
    "hang": "RuntimeError: DataLoader timed out after 60 seconds",
    "time-limit": TIME_LIMIT,
    "killed": "slurmstepd: error: *** JOB 77 ON gpu4 CANCELLED AT 2025-03-01T04:00:00 DUE TO PREEMPTION ***",
    "exception": "IndexError: list index out of range",
}

EMPTY_OPERAND = "RuntimeError: The size of tensor a (0) must match the size of tensor b (64) at non-singleton dimension"
LAZY_IMPORT = "RuntimeError: Failed to import kit.fit because of the following error (look up to see its traceback):\n"
UNDEFINED = "NameError: name 'bnb' is not defined"
BASE_CLASS = "TypeError: Schedule.__init__() takes 2 positional arguments but 3 were given"
USAGE_ERROR = "fit.py: error: the following arguments are required: --data\n"

# Further wordings, with the lines that they need around them: the log, its cause, and whether that is certain.
WORDINGS = {
    "merging an adapter into empty weights": (
        raised_in("peft/model.py", EMPTY_OPERAND, "merge_and_unload"),
        "sharded-parameter",
        True,
    ),
    "an empty operand under DeepSpeed": (raised_in("deepspeed/engine.py", EMPTY_OPERAND), "sharded-parameter", False),
    "an empty second operand": (
        traceback("RuntimeError: The size of tensor a (8) must match the size of tensor b (0) at 1", "a += param.data"),
        "sharded-parameter",
        False,
    ),
    "an empty operand with no sign of sharding": (traceback(EMPTY_OPERAND), "shape-mismatch", True),
    "a kernel's shape check": (traceback("RuntimeError: k must have shape (total_k, heads)"), "shape-mismatch", False),
    "a bad option under torchrun": (
        USAGE_ERROR + "E0301 04:00:01.5 9 api.py:8] failed (exitcode: 2) local_rank: 0 (pid: 12)",
        "invalid-configuration",
        True,
    ),
    "a bad option below its usage": ("usage: fit.py [--local_rank N]\n" + USAGE_ERROR, "invalid-configuration", True),
    **{
        message: (traceback(message), "invalid-configuration", True)
        for message in (
            "ValueError: batch_size should be a positive integer value, but got batch_size=0",
            "ValueError: num_workers option should be non-negative",
            "ValueError: Invalid learning rate: -0.1",
            "ValueError: some parameters appear in more than one parameter group",
            "RuntimeError: `self._val_loop` should not be None when calling val method.",
        )
    },
    "tokens that were never trained": (
        traceback("ValueError: Untrained tokens found, but embed_tokens & lm_head not trainable"),
        "invalid-configuration",
        False,
    ),
    "a base class that has changed": (traceback(BASE_CLASS, "super().__init__(a, b)"), "version-conflict", False),
    "a constructor called wrongly": (traceback(BASE_CLASS, "Schedule(a, b)"), "exception", False),
    "a lazy import of an absent package": (traceback(LAZY_IMPORT + "No module named 'rich'"), "missing-package", False),
    "a lazy import of a moved module": (traceback(LAZY_IMPORT + "No module named 'a.b'"), "version-conflict", False),
    "a lazy import with a known error": (traceback(LAZY_IMPORT + "undefined symbol: _ZN2at"), "library-mismatch", True),
    "an optional package": (
        traceback("ValueError: xformers is not available. Make sure it is installed correctly"),
        "missing-package",
        True,
    ),
    "a request to install": (traceback("AssertionError: Please install lmdb first"), "missing-package", False),
    "an adapter without peft": (traceback("ValueError: PEFT backend is required for LoRA"), "missing-package", False),
    "an undefined name in a library": (raised_in("kit/quantize.py", UNDEFINED), "missing-package", False),
    "an undefined name in the script": (traceback(UNDEFINED), "exception", False),
    "a frame that Colab made into a link": (
        f"[/env/dist-packages/kit/quantize.py](https://localhost:8080/#) in load()\n--> 9 bnb.load()\n{UNDEFINED}",
        "missing-package",
        False,
    ),
    "no launcher for bash": ("job.sh: line 9: torchrun: command not found", "missing-package", False),
    "no launcher for zsh": ("zsh: command not found: deepspeed", "missing-package", False),
    "no launcher on Windows": ("'yolo' is not recognized as an internal or external command", "missing-package", False),
    "another command that is absent": (".bashrc: line 3: fortune: command not found", None, False),
    "a kernel for another GPU": (traceback("RuntimeError: cuda runtime error (98) at a.cu"), "no-kernel-image", True),
    "a companion of another torch": (
        raised_in("torchaudio/__init__.py", "ImportError: cannot import name 'Flag' from 'torch.types'"),
        "library-mismatch",
        False,
    ),
    "a fork from a notebook": (
        traceback("RuntimeError: Lightning can't create new processes if CUDA is already initialized."),
        "cuda-fork",
        True,
    ),
    "an error joined to its raise": (f"raise OSError(code, text) {MESSAGES['disk-full']}", "disk-full", True),
}
