"""Files beside a checkpoint's own, which let another library load it. A checkpoint is whole without them."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from relight.record.checkpoint.safetensors import StoredTensor, open_tensor_file, write_chunks, write_tensor_file
from relight.util.files import paths_matching, read_json, sync_directory, write_json

# By path in the checkpoint: a text, or for each tensor of a safetensors file its name in the saved object.
Exports = dict[str, str | dict[str, str]]

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
_EXPORTED = r"([^/]+/){0,2}((adapter_|generation_)?config\.json|(adapter_)?model\.safetensors)"
_DEFERRED = ".exports.json"


def write_exports(checkpoint: Path, exports: Exports, tensors: Mapping[str, StoredTensor]) -> None:
    """Write all the exported files, or none if the disk fills up."""
    written = []
    try:
        for name, content in exports.items():
            written.append(path := checkpoint / name)
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if isinstance(content, str):
                write_chunks(path, [content.encode()])
            else:
                write_tensor_file(path, {key: tensors[saved] for key, saved in content.items()})
            sync_directory(path.parent)
    except OSError:
        for path in written:
            with suppress(OSError):
                path.unlink()


def defer_exports(part: Path, name: str, exports: Exports) -> None:
    """Note a sharded model's exports in the first rank's part. They can be written once its shards are joined."""
    with suppress(OSError):
        write_json(part / f"{name}{_DEFERRED}", exports)


def write_deferred_exports(part: Path, name: str, whole_model: Path | None) -> None:
    """Write the exports that a part has noted beside the joined model's file, if there is one, and drop the note."""
    note = part / f"{name}{_DEFERRED}"
    with suppress(OSError, ValueError):
        if whole_model and note.exists():
            write_exports(whole_model.parent, read_json(note), open_tensor_file(whole_model))
    note.unlink(missing_ok=True)


def pretrained_folders(checkpoint: Path) -> list[Path]:
    """Return the folders of a checkpoint that Transformers' or PEFT's `from_pretrained` loads."""
    try:
        return sorted(file.parent for name in (CONFIG, ADAPTER_CONFIG) for file in checkpoint.rglob(name))
    except OSError:
        return []


def exported_files(checkpoint: Path, written_by: float) -> list[Path]:
    """Return the exported files. No manifest lists them, so a later file of such a name is taken for the user's."""
    return [file for file in paths_matching(checkpoint, _EXPORTED) if file.lstat().st_mtime <= written_by]
