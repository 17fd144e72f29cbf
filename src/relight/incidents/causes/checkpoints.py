"""Causes in saving and loading weights and training state."""

from relight.incidents.causes.schema import Cause, likely, sure

_LOADING = "serialization.py|torch.load|load_checkpoint|load_state_dict|safetensors|torch/hub"
_UNFINISHED = (
    "The save was probably interrupted: move that folder away, and resume from the checkpoint before it. On several "
    "nodes, check that all of them see the same folder."
)

ROWS = (
    Cause(
        name="corrupt-checkpoint",
        title="damaged checkpoint",
        patterns=(
            sure(
                "PytorchStreamReader failed",
                "failed finding central directory",
                "invalid header or archive is corrupted",
                "Error while deserializing header",
                "{HeaderTooLarge|HeaderTooSmall|MetadataIncompleteBuffer|InvalidHeaderDeserialization}",
                "unexpected EOF{, expected # more bytes|. The file might be corrupted}",
                "storage has wrong {|byte} size",
                "Invalid magic number; corrupt file",
                "invalid load key",
                "You seem to have cloned a repository without having git-lfs installed",
                "{incomplete metadata, file not fully covered|InvalidHeaderLength}",
                "The safetensors archive passed at ...does not contain",
            ),
            sure(
                "{Ran out of input|pickle data was truncated|unpickling stack underflow|could not find MARK}",
                "{File is not a zip file|Bad CRC-32|Unsupported operand #|invalid hash value|Expected hasRecord}",
                "{tarfile.ReadError|InvalidHeaderError}",
                "KeyError: \"filename 'storages' not found",
                near=_LOADING,
                unless="operand 149|operand 71",  # sound pickles, which weights_only does not take
            ),
            sure(
                "No such file or directory: '...trainer_state.json",
                "seems a bogus DeepSpeed checkpoint folder",
                "Missing ZeRO-3 checkpoint file for",
                advice=_UNFINISHED,
            ),
            sure("EOFError", raised_in=r"torch[/\\](?:serialization|_weights_only_unpickler)"),
            sure("JSONDecodeError", near="TrainerState.load_from_json", advice=_UNFINISHED),
            likely(
                "No such file or directory",
                line=r"Error.*(?:(?:checkpoint-|global_step_?|step[-_]|iter_)\d+[/\\]\S*\.(?:pt|pth|bin|safetensors)"
                r"|\.distcp|[/\\]\.metadata)\b",
                note="A checkpoint's folder lacks one of its files.",
                advice=_UNFINISHED,
            ),
            likely("Can't find a valid checkpoint at", note="The folder has no weights.", advice=_UNFINISHED),
            likely(
                "{EOFError|negative seek value|OSError: [Errno 22] Invalid argument}",
                near="in _legacy_load|_open_zipfile_reader|PyTorchFileReader",
                note="torch.load ran into the end of the file.",
            ),
            likely(
                "{EOFError: Ran out of input|pickle data was truncated}",
                "Unable to load weights from {pytorch|} checkpoint file",
                unless="reduction.pickle.load|from_parent|spawn.py",
                note="A pickle ends too early; the log does not show for certain that it is a checkpoint.",
            ),
            likely(
                "{could not parse ModelProto from|model_proto->ParseFromArray}",
                "It looks like the config file at ...is not a valid JSON file",
                note="One of the model's files is damaged.",
            ),
        ),
        advice=(
            "The file was cut short or is not a checkpoint: use an earlier one, or copy it again.",
            "Look at its size and first bytes: a Git LFS pointer or an HTML page often stands in for a download.",
        ),
    ),
    Cause(
        name="weights-only-load",
        title="torch.load refused an object in the file",
        patterns=(
            sure(
                "Weights only load failed",
                "WeightsUnpickler error",
                "Unsupported global: GLOBAL",
                "was not an allowed global by default",
                "Cannot use ``weights_only=True`` with {TorchScript archives|files saved in the legacy}",
            ),
        ),
        advice=(
            "Since torch 2.6, torch.load takes only tensors and plain data. If you trust the file, allow the class "
            "that it names with torch.serialization.add_safe_globals, or pass weights_only=False.",
            "If a library makes the call, upgrade it. TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1 helps for a trusted file, "
            "unless the call itself says weights_only=True.",
        ),
        follows=("corrupt-checkpoint",),
    ),
    Cause(
        name="tied-weights-save",
        title="tied weights cannot be saved in this format",
        patterns=(
            sure(
                "Some tensors share memory",
                "The weights trying to be saved contained shared tensors",
                "Error while trying to find names to remove to save state dict",
                "None is covering the entire storage",
            ),
        ),
        advice=(
            "safetensors refuses tensors that share memory: save with safetensors.torch.save_model, or clone the tied "
            "tensor in the state dict.",
            "With Transformers, declare the pair in the model's _tied_weights_keys. Before version 5, "
            "save_safetensors=False (safe_serialization=False in save_pretrained) works too.",
        ),
    ),
    Cause(
        name="unsaveable-state",
        title="something in the state cannot be saved",
        patterns=(
            sure(
                "You are trying to save a non contiguous tensor",
                advice="Before saving, run `for p in model.parameters(): p.data = p.data.contiguous()`.",
            ),
            sure(
                "is not JSON serializable",
                near="save_pretrained|_save_checkpoint|save_to_json|to_json_string",
                advice="Turn that value of the configuration or the logged metrics into a plain one, as with .item().",
            ),
            sure(
                "Fix these issues to save the configuration",
                advice="Correct model.generation_config: temperature and top_p need do_sample=True.",
            ),
            sure(
                "{Can't|cannot} pickle",
                "Can't get local object",
                raised_in=r"torch[/\\]serialization",
                advice="Save state_dict(), and not the object itself.",
            ),
            sure(
                "Attempted to access the data pointer on an invalid python storage",
                advice="The weights are sharded or wrapped: gather a full state dict, and save that.",
            ),
            likely(
                "Serialization of parametrized modules is only supported through state_dict",
                "is invalid, expected torch.Tensor but received",
                "Only Tensors created explicitly by the user (graph leaves) support the deepcopy protocol",
                "GenerationConfig is invalid",
            ),
        ),
        advice=("Try a save before the first step, so that such an error costs no training.",),
    ),
    Cause(
        name="checkpoint-mismatch",
        title="the checkpoint does not fit this run",
        patterns=(
            sure(
                "loaded state dict has a different number of parameter groups",
                "loaded state dict contains a parameter group that doesn't match",
                "is not specified in param_groups[#] when resuming an optimizer",
                "Trying to restore {optimizer|learning rate scheduler} state but checkpoint contains only the model",
                "OptimizerParamScheduler: class input value ...do not match",
                "The source state dict is empty, possibly because it was saved",
                advice="The optimizer or scheduler is not the one that was saved: freeze and group the same "
                "parameters, or load only the weights and start a new optimizer.",
            ),
            sure(
                "Error(s) in loading state_dict for ...{Missing|Unexpected} key(s)",
                "Error: {Missing|Unexpected} key(s) in state_dict",
                "Missing key in checkpoint state_dict",
                "Checkpoint module state did not match the model",
                "Following weights were not initialized from checkpoint",
                "There is no module or parameter named",
                advice="Compare the names on both sides. A prefix such as module. (DDP) or _orig_mod. (torch.compile) "
                "has to be taken off; strict=False would leave those weights untrained.",
            ),
            sure(
                "The checkpoint being loaded used a DP world size of",
                "Invalid checkpoints and world size for sd",
                advice="Resume on as many ranks as saved it, or convert it with DeepSpeed's ds_to_universal.py.",
            ),
            sure("Size mismatch between saved ...and current", "Global shape mismatch for loaded"),
            likely(
                "The size of tensor a (#) must match",
                near="in _load_zero_checkpoint|in _load_legacy_checkpoint|in _rigid_load_state_dict",
                overrules=True,
                note="ZeRO's saved partitions have other sizes: the trained parameters or the ranks have changed.",
            ),
            likely(
                "No such file or directory: '...world_size_#_rank_#",
                note="Shards are missing, as when the number of ranks has changed since the save.",
            ),
            likely(
                "AssertionError", near="len(self.ckpt_list) > 0", note="DeepSpeed found no shards of its own there."
            ),
            likely(
                "KeyError:",
                near="in load_state_dict|optimizer.load_state_dict|in __setstate__|local_load_plan",
                note="The saved state lacks an entry that this run needs.",
            ),
            likely(
                "KeyError: '{state_dict|model_state_dict|optimizer|optimizer_state_dict|param_groups|lr_scheduler}'",
                "KeyError: '{pytorch-lightning_version|model|epoch|exp_avg|scheduler}'",
                near="checkpoint|ckpt|resume|load_state_dict",
                note="The file lacks an entry that the code reads, so other code probably wrote it.",
            ),
            likely("{Error(s) in loading state_dict|Expected state_dict to be dict-like}", raised=True),
            likely(
                "Can't get attribute '*' on <module '__main__'",
                near="serialization.py|torch.load",
                note="The file holds a whole object, whose class this script does not define.",
            ),
        ),
        advice=("Resume with the code and configuration that wrote the checkpoint, and check its path.",),
    ),
)
