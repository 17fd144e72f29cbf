"""Causes in which Python packages are installed, and in their versions."""

from relight.incidents.causes.schema import IN_LIBRARY, SHELL, Cause, likely, sure, weak

_LIBRARIES = (
    r"torch\w*|transformers|tokenizers|accelerate|peft|trl|datasets|diffusers|huggingface_hub|deepspeed|bitsandbytes|"
    r"vllm|sglang|unsloth\w*|(?:pytorch_)?lightning|timm|numpy|scipy|sklearn|pandas|pyarrow|PIL|cv2|keras|tensorflow|"
    r"triton|flash_attn|xformers|megatron|transformer_engine|mm(?:cv|engine|det|seg)|pydantic|librosa|albumentations|"
    r"axolotl|verl|nemo|lerobot|ultralytics|monai|swift|sentence_transformers|matplotlib|skimage|moviepy|"
    r"torchao|liger_kernel|wandb|ray|jax|gym\w*|google\.protobuf|"
    r"distutils|collections|pkgutil|inspect"
)
_LIBRARY_CALLS = (
    r"\w*(?:Trainer|TrainingArguments)|(?:SFT|DPO|GRPO|PPO|KTO|ORPO|Reward|Lora|Peft)Config|Accelerator|"
    r"ReduceLROnPlateau|hf_hub_download|snapshot_download|load_dataset|compute_loss|training_step|_get_train_sampler"
)
_WRONG_ARGUMENTS = (
    "got an unexpected keyword argument",
    "takes {#|from # to #} positional argument{|s} but #",
    "missing # required {positional|keyword-only} argument",
    "got multiple values for {|keyword} argument",
)
# A library that misses an attribute of these was more likely given the wrong object.
_PASSED_IN = r"NoneType|str|list|dict|tuple|int|float|bool|Tensor|numpy\.|\w+Output(?:With\w+)?\W|\w*DataParallel\W"
_LAUNCHERS = "python[\\d.]*|accelerate|torchrun|deepspeed|llamafactory-cli|axolotl|swift|tune|yolo|nnUNetv2_train"
_LAZY_IMPORT = "because of the following error (look up to see its traceback):"  # it drops the error's type
_NOT_ON_PATH = "The shell did not find the command: activate its environment in the job's script."
_CHANGED = "A package that calls another in a way that it does not accept was usually written for another release."

ROWS = (
    Cause(
        name="version-conflict",
        title="package versions that do not fit together",
        patterns=(
            sure(
                "is required for a normal functioning of this module, but found",
                "is used but incompatible. Please install",
                "we now require users to upgrade torch to at least",
                "Found an incompatible version of",
                "{pkg_resources.|Contextual}VersionConflict",
                "ResolutionImpossible",
                "because these package versions have conflicting dependencies",
                "Your currently installed version of Keras is Keras 3",
                "Descriptors {cannot|can not} {|not} be created directly",
                "Detected {incompatible|mismatched} Protobuf Gencode/Runtime",
                "was a deprecated alias for the builtin",
                "was removed in the NumPy 2.0 release",
                "Unable to avoid copy while creating an array as requested",
                "`rope_scaling` must be a dictionary with {|with} two fields",
                "no_sync context manager is incompatible with gradient partitioning",
                "can only be an entire path component",
                "Loading a dataset cached in a LocalFileSystem is not supported",
            ),
            sure(
                "but Transformers does not recognize this architecture",
                "did not match any variant of untagged enum {ModelWrapper|PyPreTokenizerTypeWrapper}",
                "Feature type 'List' not found",
                advice="The files were written by a newer release: upgrade transformers, tokenizers and datasets.",
            ),
            sure(
                "Dataset scripts are no longer supported",
                advice="datasets 4 runs no loading scripts: load a Parquet copy of the data, or pin `datasets<4`.",
            ),
            sure(
                "No module named 'torchvision.transforms.functional_tensor",
                "No module named '{torch._six|triton.ops|numpy._core|mmcv.runner|mmcv.parallel|transformers.deepspeed}",
                raised=True,
            ),
            likely(
                "No module named '{distutils|imp|pkg_resources|cgi|audioop}'",
                line=r"Error: No module named .(distutils|imp|pkg_resources|cgi|audioop)\b",
                advice="A newer Python or setuptools has dropped this module: upgrade the package that imports it.",
            ),
            likely(
                "No module named",
                line=rf"Error: No module named .(?:{_LIBRARIES})\.(?!_ext|_C)\w",
                note="The package is installed, but this release of it has no such module.",
            ),
            likely(
                "cannot import name '*' from",
                "ImportError: cannot import name",
                line=rf"-packages|[/\\]lib[/\\]python|from .(?:{_LIBRARIES})\b",
                unless="partially initialized",
                note="The package is installed, but this release of it has no such name.",
            ),
            likely(
                "has no attribute",
                line=rf"AttributeError: module .(?:{_LIBRARIES})\b",
                note="This release of the package has no such name, unless it is misspelt.",
            ),
            likely(*_WRONG_ARGUMENTS, line=rf"TypeError: .*\b(?:{_LIBRARY_CALLS})(?:\.\w+)?\(\)", note=_CHANGED),
            likely(
                *_WRONG_ARGUMENTS,
                line=r"TypeError: (?:\w+\.)?__init__\(\)",
                near="super().__init__|self).__init__",
                note="If the base class is a library's, the subclass was written for another release of it.",
            ),
            likely(*_WRONG_ARGUMENTS, "incompatible function arguments", raised_in=IN_LIBRARY, note=_CHANGED),
            likely(
                "has no attribute",
                line=rf"AttributeError: (?:type object |module )?.(?!{_PASSED_IN})[\w.]+. (?:object )?has no attr",
                raised_in=IN_LIBRARY,
                unless="ds_opt_adam",  # the optimizer's extension was not built
                note=_CHANGED,
            ),
            likely(
                "{requires|require|upgrade|update|must be|at least|not supported|only supported|too old|incompatible}",
                line=rf"(?:Error|Exception): .*(?i:\b(?:{_LIBRARIES}|pytorch|python|jinja2|flash.attn)\b)"
                r"[^.]{0,40}(?:(?:[<>=]=|[<>]|at least|version) ?v?\d+\.\d|\d\.[\d.]+ or (?:higher|later|newer))",
                unless="CUDA version|bf16|Ampere",
            ),
            likely("{too many|not enough} values to unpack", near="unpad_input|= self.self_attn(", note=_CHANGED),
            likely(
                "stage3_prefetch_bucket_size Input should be a valid integer, got a number with a fractional",
                overrules=True,
                note="An older Transformers turns 'auto' into a fraction, which a newer DeepSpeed refuses.",
            ),
            likely("'NoneType' is not iterable", near="ALL_PARALLEL_STYLES", note="transformers needs a newer torch."),
            likely("{too many|not enough} values to unpack", near="env.step(|env.reset(", note="Gym's API changed."),
            likely("KeyError:", near="ROPE_INIT_FUNCTIONS[|rope_scaling[", raised=True, note=_CHANGED),
            likely("KeyError:", raised_in=r"auto[/\\]configuration_auto", note="transformers is older than the model."),
            likely(
                "{Direct module loading failed for|Please file a bug report! Error patching}",
                "is already used by a Transformers config, pick another name",
                "Tokenizer class * does not exist or is not currently imported",
                "Could not import module '*...Are this object's requirements defined correctly",
                "infer_schema(func): Parameter * has unsupported type",
                "unsupported operand type(s) for |: '{type|types.GenericAlias|torch._C._TensorMeta}' and",
                "TypeError: 'type' object is not subscriptable",
                "requires a different Python",
                "{requires the return_complex parameter|invalid index of a 0-dim tensor}",
                "No matching distribution found for",
                "No solution found when resolving",
                "Only a single TORCH_LIBRARY can be used to register the namespace",
                "{expected np.ndarray (got numpy.ndarray)|Python integer # out of bounds for}",
                "Unknown quantization type",
                "_softmax_backward_data(): argument",
                "Could not find a version that satisfies the requirement",
                "is not a supported wheel on this platform",
                "fatal error: {THC/|TH/|ATen/|c10/|torch/}*.h: No such file",
                "{unsupported pickle protocol|must be called with a dataclass type or instance}",
                "mutable default <class ...is not allowed: use default_factory",
                "load() missing 1 required positional argument: 'Loader'",
                "Cache only has # layers, attempted to access layer",
                "DataLoaderIter' object has no attribute 'next'",
                "Unrecognized {image processor|processing class|video processor} in",
                "object has no attribute '{recompute_scale_factor|approximate|_non_persistent_buffers_set}'",
            ),
            weak(_LAZY_IMPORT, raised=True, note="An installed package that fails on import rarely fits the others."),
            weak("pip's dependency resolver does not currently take", note="pip says so as it installs."),
        ),
        advice=(
            "Install the versions that the project pins, in a fresh environment; `pip check` lists declared conflicts.",
            "Without pins, upgrade the package that makes the failing call, or downgrade the one that it calls to a "
            "version of the same date.",
        ),
        follows=("library-mismatch",),
    ),
    Cause(
        name="missing-package",
        title="a package is missing",
        patterns=(
            sure(
                "library but it was not found in your environment",
                "requires the following packages that were not found in your environment",
                "PackageNotFoundError: No package metadata was found for",
                "To support {decoding|encoding} * please install",
                "Cannot find a working triton installation",
                "TritonMissing",
                "is not available. Make sure it is installed correctly",
                raised=True,
            ),
            sure(
                "the package {flash_attn|for FlashAttention#} {seems to be not|doesn't seem to be} installed",
                "ModuleNotFoundError: No module named 'flash_attn",
                advice="Pass attn_implementation='sdpa', or run `pip install flash-attn --no-build-isolation`.",
            ),
            sure(
                "{libGL.so.1|libgthread-2.0.so.0|libglib-2.0.so.0}: cannot open shared object file",
                advice="OpenCV wants a desktop's libraries: replace opencv-python with opencv-python-headless.",
            ),
            likely(
                "No module named",
                line=r"Error: No module named .(?:\S+\._(?:ext|C)|amp_C|fused_\w+|\w+_cuda)\W*$",
                advice="This is a compiled extension: build its package again, with nvcc present, against this torch.",
            ),
            likely(
                "{ModuleNotFoundError|ImportError|python|python#|python.exe}: No module named",
                note="If the module is the project's own, the working directory or PYTHONPATH is wrong instead.",
            ),
            likely(
                "No such file or directory: '{ffmpeg|ffprobe|sox|espeak|pdsh|git|java|wget|unzip|srun|torchrun}'",
                line=r"directory: .\w+.\W*$",
            ),
            likely(_LAZY_IMPORT + " No module named", line=r"No module named .\w+\W*$", raised=True),
            likely(
                "NameError: name '*' is not defined",
                raised_in=IN_LIBRARY,
                note="A library imports such a name only if an optional package is installed, and recent enough.",
            ),
            likely(
                "{not found|is not recognized as}",
                line=rf"(?<![\w/.-])(?:{_LAUNCHERS})(?:: (?:command )?not found|. is not recognized)"
                rf"|command not found: (?:{_LAUNCHERS})$",
                advice=_NOT_ON_PATH,
            ),
            likely("executable file not found in $PATH", "error: execve(): *: No such file", advice=_NOT_ON_PATH),
            weak(
                "{not found|is not recognized as an internal}",
                line=rf"{SHELL}(?:[\w./][\w./+-]*: (?:command )?not found|command not found: \w)|' is not recognized",
                advice=_NOT_ON_PATH,
            ),
            likely(
                "{Couldn't find appropriate backend to handle uri|No audio I/O backend is available}",
                advice="torchaudio reads files through another package: install soundfile, or FFmpeg.",
            ),
        ),
        advice=("Install it for the interpreter that runs the job, on every node: `python -m pip install PACKAGE`.",),
        follows=("version-conflict", "library-mismatch", "build-tools-missing"),
    ),
)
