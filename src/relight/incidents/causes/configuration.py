"""Causes in the options that a run was given."""

from relight.incidents.causes.schema import SHELL, Cause, likely, sure, weak

ROWS = (
    Cause(
        name="tokenizer-setup",
        title="the tokenizer lacks a setting",
        patterns=(
            sure(
                "Asking to pad but the tokenizer does not have a padding token",
                "Cannot handle batch sizes > 1 if no padding token is defined",
                "{The tokenizer does not have a pad token|config.pad_token_id has to be defined}",
                advice="Set tokenizer.pad_token, to eos_token if need be, and model.config.pad_token_id to its id.",
            ),
            sure(
                "tokenizer.chat_template is not set",
                "this processor does not have a chat template",
                "at least one example has no assistant tokens",
                "The chat template is not training-compatible",
                advice="Set tokenizer.chat_template. A loss on the assistant's turns needs {% generation %} in it.",
            ),
            sure(
                "You are attempting to perform batched generation with padding_side='right'",
                advice="Set tokenizer.padding_side = 'left' to generate, or use_cache=False to train and evaluate.",
            ),
        ),
        advice=("Check that the tokenizer is the one that was published with this model.",),
    ),
    Cause(
        name="invalid-configuration",
        title="an option is wrong, or options conflict",
        patterns=(
            sure(
                "Check batch related parameters. train_batch_size is not equal to",
                "Please correct the following DeepSpeed config values that mismatch",
                advice="With Transformers, set those values to 'auto' in DeepSpeed's configuration. train_batch_size "
                "is the micro-batch times the accumulation steps times the ranks.",
            ),
            sure(
                "Default process group has not been initialized",
                advice="Start it with torchrun and call init_process_group first; on one GPU, turn off SyncBatchNorm "
                "and the distributed sampler.",
            ),
            sure(
                "You can't train a model that has been loaded {with `device_map='auto'`|in 8-bit}",
                "DeepSpeed Zero-3 is not compatible with ...`device_map`",
                "You can't move a model that has some modules offloaded",
                advice="Leave out device_map when ranks train, or give each its own GPU: device_map={'': local_rank}.",
            ),
            sure(
                "You cannot perform fine-tuning on purely quantized models",
                advice="Attach an adapter such as LoRA, or load the model without quantization.",
            ),
            sure(
                "Target module{|s} ...not found in the base model",
                "is not supported. Currently, only {|the following modules are supported:} `torch.nn.Linear`",
                "Please specify `target_modules`",
                "Could not find {the|a} transformer layer class",
                advice="Take the names from print(model); for LoRA, target_modules='all-linear' fits most models.",
            ),
            sure(
                "You are using ZeRO-Offload with a client provided optimizer",
                "You are using an untested ZeRO Optimizer",
                "At most one of fp16 and bf16 can be True",
                "load_best_model_at_end requires the",
                "args.max_steps must be set to a positive value if dataloader does not have a length",
                "does not implement __len__, max_steps has to be specified",
                "Some {specified arguments|keys} are not used by the HfArgumentParser",
                "sampler option is mutually exclusive with shuffle",
                "option could only be specified in multiprocessing",
                "batch_size should be a positive integer value, but got",
                "{num_workers|timeout|prefetch_factor} option should be non-negative",
                "Error: Invalid {learning rate|epsilon value|beta parameter at|weight_decay value|momentum value}",
                "some parameters appear in more than one parameter group",
                "_loop` should not be None when calling {train|val|test} method",
                "{MisconfigurationException|ConfigCompositionException|MissingConfigException|MissingMandatoryValue}:",
                "{ConfigAttributeError|ConfigKeyError|InterpolationKeyError|OverrideParseException}:",
                "To append to your config use +",
                "is not a valid YOLO argument",
                "Output directory ...already exists and {is not empty|resume is}",
                "Expandable segments are not compatible with memory pool",
                "{Undefined dataset ...in dataset_info.json|Please launch distributed training with}",
                "activation_checkpointing in FSDP config and the gradient_checkpointing in",
                "validation error{|s} for {DeepSpeed|Config}",
            ),
            sure(
                "error: {unrecognized arguments|the following arguments are required|ambiguous option}",
                "error: argument *: {invalid|expected}",
            ),
            sure(
                "error: unrecognized arguments: --local-rank",
                advice="Start it with torchrun, and read LOCAL_RANK from the environment.",
            ),
            likely(
                "{must|should} be {|evenly} {divisible by|a multiple of}",
                "{is not|isn't|are not} {|evenly} divisible by",
                "only support equal chunk",
                raised=True,
                advice="Choose sizes that divide: batches by ranks and generations, heads and layers by parallelism.",
            ),
            likely(
                "found, but embed_tokens & lm_head not trainable",
                advice="The data has tokens that the base model was never trained on: start from the instruct model, "
                "or add embed_tokens and lm_head to target_modules.",
            ),
            likely("`trust_remote_code=True`", "Tried to step # times. The specified number", raised=True),
            likely("is not in struct full_key"),
            likely(
                "{Cannot find primary config|Config search path: provider=|hydra.cc/docs/*/advanced/override_grammar}",
                "{Could not consume arg|The function received no value for the required argument}",
                "{Batch job submission failed|srun: error: Unable to allocate resources}",
                "{Invalid device string|device type at start of device string}",
                "does not have a deterministic implementation, but you set",
                "Early stopping conditioned on metric",
                "compatible with .grad() or {when|passing} an `inputs` parameter",
            ),
            likely("FileExistsError:", note="The output's path is taken, or several ranks made it at once."),
            weak(
                "not found",
                line=rf"{SHELL}(?:--?[\w-]+|\S+=\S*): (?:command )?not found",
                advice="The shell ran an option as a command: look for a stray space or an unset variable.",
            ),
        ),
        advice=("Correct the option that the message names; check it against the installed release's documentation.",),
        follows=("version-conflict",),
    ),
    Cause(
        name="tracker-failed",
        title="the experiment tracker failed",
        patterns=(
            sure(
                "wandb.errors.{|errors.}{Comm|Usage|Authentication}Error",
                "{api_key not configured (no-tty)|Run initialization has timed out after}",
                raised=True,
            ),
            weak("wandb: ERROR", line=r"wandb: ERROR (?!Control-C|Abnormal program exit)"),
        ),
        advice=("Give the job WANDB_API_KEY and a route to the server, or set WANDB_MODE=offline and sync later.",),
        retryable=True,
    ),
)
