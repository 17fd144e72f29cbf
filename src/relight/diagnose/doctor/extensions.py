"""The well-known extensions of torch: the names that they go by, and how each is made to fit the installed torch."""

import re
from dataclasses import dataclass

from relight.diagnose.wheels.tables import Numbers, dotted, numbers

_FROM_SOURCE = "pip install --force-reinstall --no-deps --no-cache-dir --no-build-isolation --no-binary {name} {name}"
_INDEX = "--index-url https://download.pytorch.org/whl/{variant}"
_PYG = "pip install --force-reinstall --no-deps {name} -f https://data.pyg.org/whl/torch-{release}+{variant}.html"


@dataclass(frozen=True)
class KnownExtension:
    """A package by its name on PyPI. `words` is a pattern for it, its folders and its libraries, if they differ."""

    name: str
    cure: str | None = None
    words: str | None = None


KNOWN_EXTENSIONS = (
    KnownExtension("xformers", "pip uninstall -y xformers && pip install xformers torch=={release} " + _INDEX),
    KnownExtension("vllm", "pip install --force-reinstall vllm  # It brings the torch that it was built for."),
    KnownExtension("flash-attn", f"FLASH_ATTENTION_FORCE_BUILD=TRUE {_FROM_SOURCE}", r"flash[_-]att(?:ention|n)"),
    KnownExtension("bitsandbytes", "pip install --upgrade bitsandbytes"),
    KnownExtension("mmcv", "pip uninstall mmcv mmcv-full, and then mim install mmcv"),
    KnownExtension("torchtext", "torchtext has ended, and its last release (0.18.0) needs torch 2.3"),
    KnownExtension("torchao", "install the release for this torch, by https://github.com/pytorch/ao/issues/2919"),
    KnownExtension("torchcodec", "install the release for this torch, by the table in torchcodec's README"),
    KnownExtension("torch-scatter", _PYG),
    KnownExtension("torch-sparse", _PYG),
    KnownExtension("torch-cluster", _PYG),
    KnownExtension("pyg-lib", _PYG, r"pyg[_-]lib|libpyg"),
    KnownExtension("mamba-ssm", f"MAMBA_FORCE_BUILD=TRUE {_FROM_SOURCE}", r"mamba[_-]ssm|selective_scan_cuda"),
    KnownExtension("causal-conv1d", f"CAUSAL_CONV1D_FORCE_BUILD=TRUE {_FROM_SOURCE}"),
    KnownExtension("deepspeed", _FROM_SOURCE),
    KnownExtension("apex", words=r"apex|amp_C|fused_layer_norm_cuda"),
    KnownExtension("transformer-engine"),
    KnownExtension("detectron2"),
    KnownExtension("pytorch3d"),
    KnownExtension("torchvision"),
    KnownExtension("torchaudio"),
)


def extension_named_in(text: str) -> str | None:
    """Return the first known extension that a path or a message names."""
    found = ((re.search(_words(known), text, re.IGNORECASE), known.name) for known in KNOWN_EXTENSIONS)
    return min(((match.start(), name) for match, name in found if match), default=(0, None))[1]


def torch_in_version(version: str) -> Numbers:
    """Return the series of torch that "2.7.4+cu12torch2.6cxx11abiTRUE" or "2.1.2+pt24cu121" names."""
    found = re.search(r"\+.*?(?:torch|pt)(\d)\.?(\d{1,2})(?!\d)", version)
    return numbers(f"{found[1]}.{found[2]}") if found else ()


def how_to_refit(name: str | None, release: Numbers, variant: str | None) -> str:
    """Return the step that gets an extension built for that torch."""
    if variant == "cpu":
        return f"Install {name or 'the extension'} again: in a CPU build for this torch, or after a GPU build of torch."
    cure = next((known.cure for known in KNOWN_EXTENSIONS if known.name == name), None)
    torch = f"torch {dotted(release)}" if release else "the installed torch"
    if cure is None:
        return (
            f"Rebuild {name or 'the extension'} from source with {torch}: remove its build folder, "
            "and reinstall it with pip's --no-build-isolation --no-cache-dir."
        )
    command = cure.format(name=name, release=dotted(release) or "VERSION", variant=variant or "VARIANT")
    return f"Reinstall {name} for {torch}, or rebuild it from source:\n  {command}"


def _words(known: KnownExtension) -> str:
    return rf"(?<![a-z])(?:lib)?(?:{known.words or known.name.replace('-', '[_-]')})(?![a-z])"
