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
    "no parameters to flatten": (
        raised_in("torch/_utils.py", "RuntimeError: expected a non-empty list of Tensors", "_flatten_dense_tensors"),
        "loss-without-gradient",
        False,
    ),
    "a host that is called node": (
        traceback("RuntimeError: The client socket has failed to connect to any network address of (node1, 29500)."),
        "rendezvous-failed",
        True,
    ),
    "a download with zeros in an address": (
        raised_in("huggingface_hub/get.py", "OSError: Max retries exceeded with url: /a (<Pool at 0x000001F2>)"),
        "download-failed",
        True,
    ),
    "a compile cache whose hash holds df": (
        traceback("FileNotFoundError: [Errno 2] No such file or directory: '/home/me/.triton/cache/7df1/k.json'"),
        "shared-compile-cache",
        False,
    ),
    "another collective's data taken for a size": (
        raised_in("c10d.py", "RuntimeError: CUDA out of memory. Tried to allocate more than 1EB", "all_gather_object"),
        "collective-mismatch",
        False,
    ),
    "a flat shard in place of a weight": (
        raised_in("torch/distributed/fsdp/run.py", "RuntimeError: size mismatch, got input (2), mat (2x4), vec (9)"),
        "sharded-parameter",
        False,
    ),
    "a vector of another size without sharding": (
        traceback("RuntimeError: size mismatch, got input (2), mat (2x4), vec (9)"),
        "shape-mismatch",
        True,
    ),
    "text in a batch": (
        traceback("ValueError: too many dimensions 'str'")
        + "The above exception was the direct cause of the following exception:\n"
        + traceback("ValueError: Unable to create tensor, you should probably activate padding"),
        "dataset-format",
        False,
    ),
    "a wrapper around an error that can be guessed": (
        traceback("RuntimeError: Got 5 channels")
        + "The above exception was the direct cause of the following exception:\n"
        + traceback("RuntimeError: Stage 2 gave up"),
        "shape-mismatch",
        False,
    ),
    "an error that Ray has counted": ("KeyError: 'gemma9' [repeated 3x across cluster]", "version-conflict", False),
    "the script's own call through a container": (
        raised_in("torch/nn/modules/container.py", "TypeError: Block.forward() missing 1 required positional argument"),
        "exception",
        False,
    ),
    "an array in place of a tensor": (
        raised_in("torch/nn/functional.py", "AttributeError: 'numpy.ndarray' object has no attribute 'dim'"),
        "exception",
        False,
    ),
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
    "a weight left on the meta device": (
        traceback("RuntimeError: Tensor on device meta is not on the expected device cpu!"),
        "meta-tensor",
        True,
    ),
    "a padding row of an empty weight": (
        traceback("IndexError: index 0 is out of bounds for dimension 0 with size 0", "w[padding_idx].zero_()"),
        "sharded-parameter",
        True,
    ),
    "an error that Hydra caught": (
        traceback("InstantiationException: Error in call to target 'kit.Trainer':")
        + "TypeError(\"Trainer.__init__() got an unexpected keyword argument 'devices'\")\nfull_key: trainer",
        "version-conflict",
        False,
    ),
    "float16 on the CPU": (traceback("RuntimeError: \"conv_cpu\" not implemented for 'Half'"), "dtype-mismatch", False),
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
    "a peer that failed at a barrier": (
        traceback("RuntimeError: Rank 3 reached monitoredBarrier, but received errors while waiting for rank 0"),
        "peer-died",
        True,
    ),
    "a rank that never came": (
        traceback("RuntimeError: [2] is retrieving an id via c10d key-value store by key '0', but got: wait timeout"),
        "collective-timeout",
        False,
    ),
    "Lightning without a GPU": (
        traceback("MisconfigurationException: `CUDAAccelerator` can not run on your system"),
        "no-gpu-visible",
        True,
    ),
    "a layer that LoRA does not take": (
        traceback("ValueError: Target module Block() is not supported. Currently, only `torch.nn.Linear` is."),
        "invalid-configuration",
        True,
    ),
    **{
        log: (log, cause, False)
        for log, cause in (
            ("OutOfMemoryError        Traceback (most recent call last)\nCell In[3], line 1", "gpu-out-of-memory"),
            ("WARNING a.jpg: left out: Label class 7 exceeds the count", "label-out-of-range"),
            ("The job stopped: cannot pickle 'module' object", "unpicklable-for-workers"),
            ("THCudaCheck FAIL file=pool.cu line=4 error=209 : ?", "no-kernel-image"),
            ("RuntimeError: roi_pool: implementation for device cuda:1 not found", "library-mismatch"),
            ("RuntimeError: Not compiled with GPU support", "library-mismatch"),
            ("The job stopped: cannot import name 'Tuner' from 'peft.tuners'", "version-conflict"),
            ("RuntimeError: stft requires the return_complex parameter", "version-conflict"),
            ("IndexError: invalid index of a 0-dim tensor", "version-conflict"),
            ("/env/bin/python3: No module named kit", "missing-package"),
            ("FileNotFoundError: [Errno 2] No such file or directory: 'ffprobe'", "missing-package"),
            ("PermissionError: [Errno 1] Operation not permitted: 'out'", "permission-denied"),
            ("cv2.error: !_src.empty() in function 'blur'", "corrupt-sample"),
            ("ValueError: Tried to step 9 times. The specified number of total steps is 8", "invalid-configuration"),
            ("Key 'rate' is not in struct\n    full_key: optim.rate", "invalid-configuration"),
            ("ERROR: the folder runs/a does not exist", "missing-file"),
            ("jinja2.exceptions.UndefinedError: 'turn' is undefined", "dataset-format"),
            ("assert x.shape[1] == 3\nAssertionError", "shape-mismatch"),
            ("ValueError:\nThe option mode must be one of a, b", "invalid-configuration"),
            ("".join(f"epoch {n}\navg_loss=nan\nepoch {n} saved\n" for n in range(3)) + 3 * "epoch 3\n", "non-finite"),
            ("".join(f"  {n}/50   1.2G   nan   nan   nan   9   640\n" for n in range(3)), "non-finite"),
        )
    },
    "a frame that an editor made into a link": (
        f"File [/env/site-packages/kit/io.py:9](file:///io.py), in load()\n--> [9](file:///io.py) f()\n{UNDEFINED}",
        "missing-package",
        False,
    ),
    "a framework that runs from a clone": (
        traceback('  File "/src/megatron/core/gpt.py", line 9, in __init__\n    check()\nValueError: bad layers'),
        "invalid-configuration",
        False,
    ),
    "a guess does not hide a known error": (
        on_rank(0, traceback(MESSAGES["invalid-configuration"])) + on_rank(1, traceback("OSError: please upgrade kit")),
        "invalid-configuration",
        True,
    ),
    "an error joined to its raise": (f"raise OSError(code, text) {MESSAGES['disk-full']}", "disk-full", True),
}

# An exception for each rule that guesses. Those that get no guess follow.
GUESSES = {
    "a shape with too few or too many dimensions": "a, b = x.shape\nValueError: too many values to unpack",
    "a text file that ends inside a character": traceback("UnicodeDecodeError: 'utf-8' codec: unexpected end of data"),
    "bytes that are not in the expected encoding": traceback("UnicodeDecodeError: 'utf-16-le' codec: illegal encoding"),
    "settings that a library has since frozen": "dataclasses.FrozenInstanceError: cannot assign to field 'seed'",
    "an enum without a newer member": "AttributeError: LANCZOS5. Did you mean: 'LANCZOS'?",
    "a plain bug": traceback("ValueError: the dataset's column must be an index, not NoneType"),
    "a library's class lacks an attribute": traceback("AttributeError: 'SFTConfig' object has no attribute 'pack'"),
    "a library's class takes other arguments": "TypeError: LlamaModel.forward() got an unexpected keyword argument 'a'",
    "a keyword that came or went": traceback("TypeError: run() got an unexpected keyword argument 'cache_position'"),
    "a model that is newer than the library": "KeyError: 'gemma9'",
    "talk of versions": traceback("RuntimeError: The hook on_end was removed; use on_stop"),
    "talk of installing": traceback("RuntimeError: Reading video needs the decord package"),
    "a tracker's error": traceback("mlflow.exceptions.MlflowException: the run is gone"),
    "a download that failed": traceback("RuntimeError: Unable to download the vocabulary"),
    "no GPU": "assert torch.cuda.is_available()\nAssertionError",
    "no samples": traceback("RuntimeError: Found no usable cases"),
    "a tokenizer lacks something": traceback("ValueError: This tokenizer has no end marker"),
    "labels beyond the classes": traceback("ValueError: Each label must lie in the range 0 to 4"),
    "a reader of tables or chats": traceback("pandas.errors.ParserError: line 3 has 5 fields"),
    "records of another form": traceback("RuntimeError: Each example must include a turn"),
    "a path that is not there": traceback("AssertionError: splits/val.txt does not exist"),
    "a file that cannot be decoded": traceback("RuntimeError: Unable to decode clips/4.mp4"),
    "a checkpoint that differs": traceback("RuntimeError: Found 3 unexpected keys"),
    "a length above a limit": traceback("ValueError: A length of 900 exceeds 512"),
    "a device that cannot": traceback("NotImplementedError: Fused steps are not supported on CPU"),
    "a tensor elsewhere": traceback("RuntimeError: boxes must be on the GPU"),
    "another dtype": traceback("RuntimeError: This loss is unsafe to autocast"),
    "another shape": traceback("ValueError: The axes don't match the array"),
    "an index beyond an array": traceback("IndexError: index 9 is out of bounds for axis 1 with size 9"),
    "a launcher's variable": traceback("KeyError: 'LOCAL_RANK'"),
    "a checkpoint that is not what its reader takes it for": "best = ckpt['best']\nKeyError: 'best'",
    "a configuration lacks a key": "rate = cfg['rate']\nKeyError: 'rate'",
    "a record lacks a field": raised_in("kit/fit.py", "KeyError: 'prompt'"),
    "a name that is not among the choices": traceback("ValueError: Unknown schedule 'cosin'"),
    "a demand on an option": traceback("AssertionError: The backend is missing"),
    "a demand on a named value": traceback("ValueError: drop_rate must be below 1"),
    "an assert on the options": "assert args.warmup < args.steps\nAssertionError",
    "an error while a checkpoint is loaded": raised_in("kit/io.py", "KeyError: 'ema'", "load_checkpoint"),
    "an error while a sample is prepared": raised_in("kit/image_utils.py", "KeyError: 'depth'"),
    "a check of data": raised_in("kit/dataset.py", "KeyError: 'depth'"),
    "a kernel whose import failed": "y = scan_cuda.fwd(x)\nAttributeError: 'NoneType' object has no attribute 'fwd'",
    "a kernel that was never imported": "NameError: name 'scan_cuda' is not defined",
    "an assert that there are samples": "assert num_samples > 0\nAssertionError: Check your folder",
    "a library that fails on import": raised_in("kit/types.py", "TypeError: metaclass conflict", "<module>"),
    "a library's function takes other arguments": "librosa.stft(y, 512)\nTypeError: stft() takes 1 positional argument",
    "a library's class is used in an old way": "TypeError: 'DynamicCache' object is not subscriptable",
    "a setting of another type": raised_in(
        "torch/optim/sgd.py", "TypeError: '<' not supported between instances of 'str' and 'float'"
    ),
    "text that is not in the expected form": raised_in(
        "kit/dataset.py", "ValueError: invalid literal for int() with base 10: 'id'"
    ),
    "a record lacks an element": "AttributeError: 'NoneType' object has no attribute 'text'",
    "a mean over nothing": "mean = total / num_batches\nZeroDivisionError: division by zero",
    "a hook with other arguments": "TypeError: on_fit_end() missing 1 required positional argument: 'outputs'",
    "an argument that a model no longer passes on": "c, s = position_embeddings\nTypeError: cannot unpack NoneType",
    "a tokenizer without its file": raised_in("kit/tokenization_a.py", "TypeError: expected os.PathLike, not NoneType"),
    "a search that found no file": "last = glob(pattern)[-1]\nIndexError: list index out of range",
    "a library takes a method for a value": raised_in("kit/fit.py", "TypeError: 'method' object is not iterable"),
    "a package lacks a name": traceback("AttributeError: module 'shapely' has no attribute 'Ring'"),
    "no compiler": traceback("RuntimeError: Unable to find a Fortran compiler"),
    "compiled code that does not load": traceback("ImportError: ops/roi.so: wrong ELF class"),
    "a table lacks a column": raised_in("pandas/core/frame.py", "KeyError: 'price'"),
    "ranks that do not add up": traceback("AssertionError: world size 6 does not match the mesh"),
    "an assert on sizes": "assert tokens == h * w\nAssertionError",
    "a key that names a weight": traceback("KeyError: 'stem.conv.weight'"),
    "a state dict taken for a model": traceback("AttributeError: 'dict' object has no attribute 'eval'"),
    "a choice that is in no table": "build = NETS[args.net]\nKeyError: 'resnet19'",
    "a field that the script reads from a record": "reply = example['reply']\nKeyError: 'reply'",
    "a configuration lacks an entry": traceback("AttributeError: 'EasyDict' object has no attribute 'WARMUP'"),
    "a server on this machine": traceback("aiohttp.ClientError: Cannot connect to host localhost:8000"),
    "a tracker's own frame": raised_in("wandb/sdk/run.py", "TimeoutError: no answer"),
    "a refusal": traceback("RuntimeError: Distilling is not supported here"),
    "a library's check of its arguments": raised_in("kit/tuner.py", "ValueError: Too few experts", "__post_init__"),
    "a framework's refusal": raised_in("kit/fit.py", "ValueError: No teacher").replace("go()", "raise ValueError("),
    "a line with too few or too many fields": raised_in(
        "kit/dataset.py", "ValueError: too many values to unpack (expected 2)"
    ).replace("go()", "name, tag = line.split()"),
    "a sample with None in it": raised_in("kit/collator.py", "TypeError: object of type 'NoneType' has no len()"),
    "a token that is None": "TypeError: pad(): argument 'padding_value' must be float, not NoneType",
    "a loop that never ran": traceback("UnboundLocalError: local variable 'step' referenced before assignment"),
    "the first or the largest of no samples": "first = samples[0]\nIndexError: list index out of range",
    "a list or dict in place of a dataset": traceback("AttributeError: 'list' object has no attribute 'column_names'"),
    "code that was written against a library's insides": raised_in(
        "transformers_modules/net.py", "TypeError: 'NoneType' object is not subscriptable"
    ),
    "one library hands another a plain value": raised_in(
        "transformers/configuration_utils.py", "AttributeError: 'dict' object has no attribute 'to_dict'"
    ),
    "an extension of another commit": raised_in(
        "gaussian_renderer/__init__.py", "ValueError: too many values to unpack"
    ),
    "an optimizer's state lacks an entry": raised_in("torch/optim/sgd.py", "KeyError: 'velocity'"),
    "a key of sharded weights": raised_in("torch/distributed/fsdp/_state.py", "KeyError: 7"),
    "a wait that ran out": traceback("TimeoutError: No answer from the engine"),
}

# Messages that no pattern or rule knows, with the terms of one cause.
TERMS = {
    "gpu-out-of-memory": traceback("RuntimeError: Insufficient VRAM for this resolution"),
    "host-out-of-memory": traceback("RuntimeError: The cache takes all system RAM"),
    "disk-full": traceback("RuntimeError: The export ran out of disk space"),
    "permission-denied": traceback("RuntimeError: Access is denied to the cache"),
    "storage-error": traceback("OSError: [Errno 16] Busy: '.nfs0001'"),
    "non-finite": "assert torch.isfinite(scores).all()\nAssertionError",
    "image-tokens-truncated": traceback("ValueError: Found 2 <image> tags for 1 picture"),
    "meta-tensor": traceback("RuntimeError: The head is still on the meta device"),
    "recompute-mismatch": raised_in("torch/utils/checkpoint.py", "RuntimeError: Odd state", "unpack_hook"),
    "loss-without-gradient": traceback("ValueError: All parameters are frozen"),
    "sharded-parameter": "assert weight.ds_status == READY\nAssertionError",
    "collective-mismatch": traceback("AssertionError: The keys differ across ranks"),
    "more-ranks-than-gpus": traceback("AssertionError: 4 GPUs requested, only 2 visible"),
    "no-gpu-visible": traceback("RuntimeError: The driver reports the GPU as unavailable"),
    "unsupported-on-device": traceback("RuntimeError: This kernel was written for Hopper"),
    "rendezvous-failed": traceback("torch.distributed.DistStoreError: no answer"),
    "download-failed": traceback("aiohttp.ClientPayloadError: the body broke off"),
    "compile-failed": raised_in("triton/compiler/compiler.py", "IndexError: map::at"),
    "unpicklable-for-workers": traceback("TypeError: Could not serialize the actor Scorer"),
    "unsaveable-state": raised_in("kit/fit.py", "TypeError: A set is not JSON serializable", "save_state"),
    "corrupt-checkpoint": raised_in("torch/serialization.py", "UnicodeDecodeError: invalid start byte", "load"),
    "checkpoint-mismatch": traceback("RuntimeError: The checkpoint has 12 experts, and this run 8"),
    "corrupt-sample": raised_in("PIL/TiffImagePlugin.py", "OSError: -2"),
    "empty-dataset": traceback("RuntimeError: Everything was filtered out"),
    "sequence-too-long": traceback("RuntimeError: The story overflows the context window"),
    "tokenizer-setup": traceback("RuntimeError: Which padding side?"),
    "label-out-of-range": traceback("RuntimeError: A negative class among the targets"),
    "missing-package": traceback("AssertionError: The fused norm requires Apex"),
    "version-conflict": traceback("RuntimeError: Format 3 is not backward compatible"),
    "missing-file": traceback("AssertionError: Tables not found: corpus/v1/tables"),
    "device-mismatch": traceback("RuntimeError: A cpu generator for a cuda tensor"),
    "dtype-mismatch": traceback("RuntimeError: The scan got float64"),
    "shape-mismatch": traceback("RuntimeError: Got 5 channels"),
    "dataset-format": traceback("AssertionError: Two captions for one picture"),
    "invalid-configuration": traceback("yaml.scanner.ScannerError: a tab in line 3"),
}
PLAIN_BUGS = (
    "KeyError: 'labels'",
    "ValueError: Too few experts",
    "AssertionError",
    "NotImplementedError",
    "ValueError: too many values to unpack (expected 2)",
    "AttributeError: 'MyTrainer' object has no attribute 'optimizer'",
    "AttributeError: 'Namespace' object has no attribute 'batch_size'",
    "TypeError: fit() got an unexpected keyword argument 'num_steps'",
    "TypeError: conv2d(): argument 'input' must be Tensor, not list",
    "TypeError: expected str, bytes or os.PathLike object, not NoneType",
    "ImportError: cannot import name 'Net' from 'models' (/home/me/models.py)",
    "NameError: name 'config' is not defined",
    "AttributeError: module 'models' has no attribute 'Net'",
    "ZeroDivisionError: division by zero",
    "TypeError: 'method' object is not subscriptable",
    "ValueError: invalid literal for int() with base 10: 'a'",
    "TypeError: step() missing 1 required positional argument: 'batch_size'",
    "RuntimeError: dictionary changed size during iteration",
    "AttributeError: 'Solver' object has no attribute 'checkpoint_shape'",
    "RuntimeError: view size is not compatible with the tensor's stride: it is not contiguous",
    "RuntimeError: Bad luck in /home/me/checkpoint/dataset/shape",
)
