"""Preparing what `from_pretrained` needs beside a Transformers or PEFT model's weights. Imports neither library."""

import copy
import json
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from relight.record.checkpoint.exports import ADAPTER_CONFIG, CONFIG, Exports
from relight.record.checkpoint.manifest import MAIN_MODEL
from relight.state.serialize.sharding import is_split
from relight.torch_utils import module_compat
from relight.torch_utils.modules import joined, modules_in, parameters_in, unwrap, unwrapped_path
from relight.torch_utils.warn_once import WarnOnce
from relight.util.weak import WeakMap

_warn_once = WarnOnce("Preparing the files for from_pretrained")
# Asking PEFT takes long enough to matter in every snapshot.
_adapter_keys: WeakMap[nn.Module, tuple[object, dict[str, dict[str, str]]]] = WeakMap()


def exports_of(name: str, obj: object, tensors: Mapping[str, Tensor]) -> Exports:
    """Return the extra files for the Transformers and PEFT models in `obj`.

    The main model's files go beside its weights. Any other model that is being trained, as inside a LightningModule,
    gets a folder.
    """
    exports: Exports = {}
    if isinstance(obj, nn.Module) and "transformers.modeling_utils" in sys.modules:
        with _warn_once:
            root = unwrap(obj)
            for path, model in _pretrained_parts(root, ""):
                path = path and unwrapped_path(root, path)
                is_main = name == MAIN_MODEL and not path
                if is_main or any(parameter.requires_grad for parameter in parameters_in(model)):
                    prefix = f"{path}." if path else ""
                    keys = {key.removeprefix(prefix): key for key in tensors if key.startswith(prefix)}
                    files = _files_of(model, keys, tensors, is_main=is_main)
                    folder = "" if is_main else _folder_name(f"{name}.{path}") + "/"
                    exports |= {folder + file: content for file, content in files.items()}
    return exports


def _pretrained_parts(module: nn.Module, path: str) -> Iterator[tuple[str, Any]]:
    """Yield the outermost Transformers and PEFT models in a module, each with its path."""
    if isinstance(module, sys.modules["transformers.modeling_utils"].PreTrainedModel) or _is_peft_model(module):
        yield path, module
    else:
        for name, child in module_compat.own_children(module):
            yield from _pretrained_parts(child, joined(path, name))


def _is_peft_model(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("peft"), "PeftModel", ()))


def _files_of(model: Any, keys: dict[str, str], tensors: Mapping[str, Tensor], *, is_main: bool) -> Exports:
    """Return one model's files. `keys` maps the keys of its own state dict to those of `tensors`."""
    # `peft_config` would not tell: a merged model keeps that, and has no adapters.
    if _is_peft_model(model) or getattr(model, "_hf_peft_config_loaded", False):
        return _adapter_files(model, keys, tensors)
    config = copy.copy(model.config)
    config.architectures, config.dtype = [_own_class(model).__name__], model.dtype
    files: Exports = {} if is_main else {"model.safetensors": keys}
    if model.can_generate():
        files["generation_config.json"] = model.generation_config.to_json_string()
    return files | {CONFIG: config.to_json_string()}


def _adapter_files(model: Any, keys: dict[str, str], tensors: Mapping[str, Tensor]) -> Exports:
    """Return the weights and the config of each adapter, laid out as PEFT's `save_pretrained` does."""
    signature = [(key, tensors[key].shape) for key in keys.values()]
    if model not in _adapter_keys or _adapter_keys[model][0] != signature:
        found = {name: _keys_of_adapter(model, name, keys, tensors) for name in model.peft_config}
        _adapter_keys[model] = signature, found
    files: Exports = {}
    for name, adapter_keys in _adapter_keys[model][1].items():
        if adapter_keys:
            folder = "" if name == "default" or len(model.peft_config) == 1 else _folder_name(name) + "/"
            config = {**model.peft_config[name].to_dict(), "inference_mode": True}
            config["base_model_name_or_path"] = _base_of(model, name)
            if config.get("task_type") is None and _is_peft_model(model):
                base = _own_class(model.get_base_model())
                config["auto_mapping"] = {"base_model_class": base.__name__, "parent_library": base.__module__}
            files[f"{folder}adapter_model.safetensors"] = adapter_keys
            files[folder + ADAPTER_CONFIG] = json.dumps(config, indent=2, default=sorted)  # The config holds sets.
    return files


def _keys_of_adapter(model: Any, name: str, keys: dict[str, str], tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Map the keys of an adapter's file to those of `tensors`. Empty if it saves computed tensors, as P-tuning does."""
    config = model.peft_config[name]
    is_plain_prompt = config.peft_type == "PROMPT_TUNING" or getattr(config, "prefix_projection", None) is False
    if (config.is_prompt_learning and not is_plain_prompt) or _would_ask_other_ranks(model, config):
        return {}
    adapter = sys.modules["peft"].get_peft_model_state_dict(
        model,
        state_dict={key: tensors[saved] for key, saved in keys.items()},
        adapter_name=name,
        save_embedding_layers=_was_resized(model, name),
    )
    saved_as = {id(tensors[saved]): saved for saved in keys.values()}
    if is_plain_prompt:
        saved_as[id(adapter["prompt_embeddings"])] = keys[f"prompt_encoder.{name}.embedding.weight"]
    if not all(id(tensor) in saved_as for tensor in adapter.values()):
        return {}
    prefix = "" if _is_peft_model(model) else "base_model.model."
    return {prefix + key: saved_as[id(tensor)] for key, tensor in adapter.items()}


def _would_ask_other_ranks(model: Any, config: Any) -> bool:
    """Return whether PEFT would gather tensors, to run a sharded prompt encoder or under tensor parallelism."""
    if config.is_prompt_learning:
        return any(map(is_split, parameters_in(model)))
    return any("_tp_info" in vars(module) for module in modules_in(model))


def _own_class(model: Any) -> type:
    """Return the model's class without the subclass that `fully_shard` gives it."""
    return next(cls for cls in type(model).__mro__ if not cls.__module__.startswith("torch."))


def _base_of(model: Any, adapter: str) -> str | None:
    return model.peft_config[adapter].base_model_name_or_path or getattr(model, "name_or_path", None) or None


def _was_resized(model: Any, adapter: str) -> bool:
    """Return whether the embeddings were resized, so that the base model lacks rows. PEFT's check would ask the Hub."""
    try:
        base = type(model.config).from_pretrained(_base_of(model, adapter) or "?", local_files_only=True)
        return bool(base.vocab_size != model.config.vocab_size)
    except (OSError, ValueError, AttributeError):
        return False


def _folder_name(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name).strip(".")
