"""Reading the GPUs and the driver from a report."""

import re
from dataclasses import replace
from itertools import islice

from relight.diagnose.doctor.facts import AmdGpu, Gpu
from relight.diagnose.doctor.pasted.text import loosely
from relight.diagnose.wheels.amd import TARGET, models_in
from relight.diagnose.wheels.gpus import capabilities_of
from relight.diagnose.wheels.tables import Numbers, digits_as_version, numbers

_MAX_GPUS = 64
_MAX_NAME_CHARACTERS = 80
_NAME = r"(?P<name>[A-Za-z][\w .()/\[\]-]{1,70}?)"
_BRAND = r"\b(?:NVIDIA|Nvidia|GeForce|Tesla|Quadro|GRID|TITAN|Titan|RTX|GTX)"
_CAPABILITY = r"(?P<capability>\d{1,2}\.\d)(?!\.?\d)"

# Lists of a machine's GPUs, those with whole names first.
_LISTINGS = (
    # collect_env, and nvidia-smi -L
    rf"\bGPU ?(?P<index>\d{{1,2}}) ?: ?{_NAME}(?= ?(?:$|\(UUID|GPU ?\d+ ?:|MIG \d|Nvidia driver|cuDNN|[,;|\"]))",
    rf"\bProduct Name ?: ?{_NAME}(?= ?(?:$|Product Brand))",  # nvidia-smi -q
    # nvidia-smi's table, on Linux and Windows
    rf"(?<![\w.:])(?P<index>\d{{1,2}}) {_NAME} ?"
    r"(?<![a-z])(?:On|Off|WDDM|TCC|MCDM|N/A|ERR!)\*? ?(?:\||$|[0-9A-F]{4,8}:)",
)

# The warnings of torch, of every age, and CUDA's deviceQuery.
_STATEMENTS = (
    rf"{loosely('Found')} (?:GPU ?(?P<index>\d{{1,2}}) )?(?P<name>[\s\S]{{1,80}}?){loosely('which is of')}\s?"
    rf"(?:{loosely('cuda capability')}|{loosely('compute capability (CC)')})\s?{_CAPABILITY}",
    rf"{loosely('with CUDA capability sm_')}\s?(?P<capability>\d\s?\d(?:\s?\d)?)",
    rf'\bDevice (?P<index>\d{{1,2}}): "{_NAME}"[\s\S]{{1,200}}?Major/Minor version number: {_CAPABILITY}',
    rf"name='{_NAME}', major=(?P<capability>\d{{1,2}}, minor=\d)",
)

# Before the target of a GPU that is there, unlike one in a list of those that something was built for.
_AMD_LABEL = r"\(|\bName: |amdhsa--|gcnArchName ?[=:] ?'?|GPU arch ?: ?|GFX Version: |TARGET_GRAPHICS_VERSION: "

_DRIVER = r"(\d{3}\.\d{1,3}(?:\.\d{1,3})?)(?!\d)"
_DRIVERS = (
    rf"(?:{loosely('driver version')}|KMD Version|\bdriver(?:_version)?)[ :=|\"',]{{0,5}}\n?(?:is )?v?{_DRIVER}",
    rf"Kernel Module (?:for \w+ )?{_DRIVER}",
    rf"NVIDIA-SMI {_DRIVER}",
    rf"(?:^|,) ?{_DRIVER} ?(?:,|$)",  # a cell of nvidia-smi --query-gpu
)


def gpus_in(text: str) -> tuple[Gpu, ...]:
    """Return the GPUs of the best listing, with the capabilities that warnings and queries state."""
    listings = [[_gpu(found) for found in _matches(pattern, text)] for pattern in _LISTINGS]
    stated = [_gpu(found) for pattern in _STATEMENTS for found in _matches(pattern, text)] + _queried(text)
    listed = next(filter(None, ([gpu for gpu in gpus if _is_a_name(gpu.name)] for gpus in listings)), [])
    gpus = _merged(listed, stated)
    if not any(gpu.capabilities for gpu in gpus) and all(gpu.name.endswith("...") for gpu in gpus):
        gpus = _mentioned(text) or gpus
    return tuple(dict.fromkeys(gpus))


def amd_gpus_in(text: str) -> tuple[AmdGpu, ...]:
    """Return AMD's GPUs by the targets that collect_env, rocminfo and rocBLAS give, or else by their names."""
    names = {target: name for name, target in models_in(text).items()}
    targets = dict.fromkeys(found[1] for found in _matches(rf"(?:{_AMD_LABEL})({TARGET})", text)) or names
    return tuple(AmdGpu(name=f"AMD {names.get(target, 'GPU')}", target=target) for target in targets)


def driver_in(text: str) -> str | None:
    patterns = _DRIVERS if "driver_version" in text or _queried(text) else _DRIVERS[:-1]
    found = (re.search(pattern, text, re.IGNORECASE | re.MULTILINE) for pattern in patterns)
    return next((match[1] for match in found if match), None)


def driver_cuda_in(text: str) -> Numbers:
    """Return the driver's newest CUDA. A "CUDA version" that stands alone is the toolkit's, and is passed over."""
    if found := re.search(rf"{loosely('too old (found version')}\s?(\d{{4,5}})", text):
        return int(found[1]) // 1000, int(found[1]) % 1000 // 10
    found = re.search(r"(?:Driver|KMD) Version ?: ?[\d.]{5,12}\sCUDA (?:UMD )?Version ?: ?(\d{1,2}\.\d)", text)
    return numbers(found[1]) if found else ()


def _matches(pattern: str, text: str) -> list[re.Match[str]]:
    return list(islice(re.finditer(pattern, text, re.MULTILINE), _MAX_GPUS))


def _gpu(found: re.Match[str]) -> Gpu:
    parts = found.groupdict()
    name = " ".join((parts.get("name") or _name_before(found)).split())
    index = int(parts["index"]) if parts.get("index") else None
    if stated := re.sub(r"\D", "", parts.get("capability") or ""):  # "8.6", "86" or "8, minor=6"
        return Gpu(name=name or "GPU", capabilities=(digits_as_version(stated),), index=index)
    return Gpu(name=name, capabilities=capabilities_of(name), index=index)


def _name_before(found: re.Match[str]) -> str:
    """Return the name that opens a warning, without the path, time or rank before it."""
    before = found.string[max(0, found.start() - _MAX_NAME_CHARACTERS) : found.start()]
    before = re.split(r"[:\]'\"|]", before)[-1]
    brand = re.search(_BRAND, before)
    return before[brand.start() :] if brand else before.strip().rpartition("\n")[2]


def _is_a_name(name: str) -> bool:
    """Return whether this names a GPU. Progress lines, such as "GPU 0: out of memory", start as a listing does."""
    return bool(capabilities_of(name) or re.match(rf"{_BRAND}|Graphics Device|.*\.\.\.$", name))


def _queried(text: str) -> list[Gpu]:
    """Return the GPUs in the rows of `nvidia-smi --query-gpu=... --format=csv`, with the columns in any order."""
    gpus = []
    for row in _matches(r"^[^,\n]{1,80}(?:,[^,\n]{1,80}){1,30}$", text):
        cells = [cell.strip(' "') for cell in row[0].split(",")]
        name = next((cell for cell in cells if re.fullmatch(rf"{_BRAND}[\w ()-]{{1,60}}", cell)), None)
        stated = tuple(numbers(cell) for cell in cells if re.fullmatch(_CAPABILITY, cell))
        has_capability = "compute_cap" in text or (name is not None and bool({*stated} & {*capabilities_of(name)}))
        if name and (has_capability or any(re.fullmatch(rf"{_DRIVER}|\d+ MiB", cell) for cell in cells)):
            index = int(cells[0]) if re.fullmatch(r"\d{1,2}", cells[0]) else None
            capabilities = (stated[:1] if has_capability else ()) or capabilities_of(name)
            gpus.append(Gpu(name=name, capabilities=capabilities, index=index))
    return gpus


def _merged(listed: list[Gpu], stated: list[Gpu]) -> list[Gpu]:
    """Return the listed GPUs with their stated capabilities, and then any that only a statement names."""
    gpus = list(listed)
    for statement in stated:
        same = [at for at, gpu in enumerate(gpus) if _are_same_model(gpu, statement)]
        for at in same:
            name = statement.name if gpus[at].name.endswith("...") else gpus[at].name
            gpus[at] = replace(gpus[at], name=name, capabilities=statement.capabilities)
        if not same or (not listed and statement.index is not None):
            gpus.append(statement)
    return gpus


def _are_same_model(gpu: Gpu, statement: Gpu) -> bool:
    start, whole = (re.sub(r"NVIDIA|\W", "", name) for name in (gpu.name, statement.name))
    return whole.startswith(start) if gpu.name.endswith("...") else start == whole


def _mentioned(text: str) -> list[Gpu]:
    """Return the GPUs that are named in passing: by lspci, by get_device_name(), or in a sentence."""
    word = r"(?:[A-Z0-9][\w-]{0,20})"
    start = rf"{_BRAND}[ -]?|(?<=GPU: )|(?<=configuration: )|(?<=\[)"
    names = dict.fromkeys(re.findall(rf"(?:{start}){word}(?: {word}){{0,5}}", text))
    known = {capabilities: name for name in reversed(names) if (capabilities := capabilities_of(name))}
    return [Gpu(name=name, capabilities=capabilities) for capabilities, name in reversed(known.items())]
