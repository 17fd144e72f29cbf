"""Putting an error down to the cause whose terms it uses most, whatever its sentence is."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from relight.incidents.causes.schema import IN_LIBRARY
from relight.incidents.causes.vocabulary import (
    COMPILER_CODE,
    DATA_CODE,
    DECODERS,
    LOADING_CODE,
    OPTION_CODE,
    SAMPLE_CODE,
    SAVING_CODE,
    SHARDING_CODE,
)

_ENOUGH = 3  # points. A hint gives one; with only two, plain bugs got causes.
_KEY_POINTS = 3
_PLACE_POINTS = 2
_MAX_HINTS = 4  # A long message has many by chance.
_PATH = r"[\w.~:-]*(?:[/\\][\w.-]+){2,}"  # The names of its folders say nothing of the error.
_BETWEEN_WORDS = r"(?<=[A-Za-z])(?=[A-Z][a-z]{2})"  # of CamelCase, but not of NaN or LoRA


@dataclass(frozen=True)
class Topic:
    """The terms of one cause: regular expressions for whole words, divided by commas. A space is any divider."""

    keys: str  # one is enough
    hints: str
    place: str = ""  # for any of the last frames, as "FILE in FUNCTION"

    def points(self, words: str, frames: Sequence[str]) -> int:
        placed = bool(self.place) and any(re.search(self.place, frame) for frame in frames)
        hints = min(_count(self.hints, words), _MAX_HINTS)
        return _KEY_POINTS * _count(self.keys, words) + hints + _PLACE_POINTS * placed


# Of two with equal points, the earlier wins.
TOPICS = {
    "gpu-out-of-memory": Topic(
        r"oom, vram, out of resources, resource exhausted, memory (?:capacity|profiling), (?:free|gpu) memory",
        r"memory, gpu|cuda|device, allocat\w+, insufficient|enough|exceed\w*|occupied|full|fit, [gm]i?b, kv cache",
    ),
    "host-out-of-memory": Topic(
        r"object store full, (?:cpu|host|system) (?:memory|ram)", r"ram, memory, allocat\w+, insufficient|enough"
    ),
    "disk-full": Topic(r"disk space, map full, errno 27", r"disk|storage, space|quota, full|left|enough|exceeded"),
    "permission-denied": Topic(
        r"permission denied, access is denied, (?:not|isn t) writ\w+able", r"operation, not permitted, pidfd|ptrace"
    ),
    "storage-error": Topic(
        r"(?:input output|i o) error, errno (?:16|18|19|39|121), os error 19, nfs\w*, lustre, database is locked",
        r"file system|filesystem, mount\w*, lock, os error",
    ),
    "non-finite": Topic(
        r"nan, infs, infinit[ey], (?:not|non) finite, is ?(?:nan|inf|finite), floating point error, positive definite, "
        r"(?:loss|contain\w*) (?:is |was )?inf, grad\w* overflow\w*, explod\w+|diverg(?:ed|ing)",
        r"inf, loss, grad\w*, overflow\w*, scale, too (?:small|large|low)",
    ),
    "image-tokens-truncated": Topic(
        r"(?:image|video|audio|vision|media) (?:placeholder|token|tag|span)",
        r"number|count, (?:mis)?match\w*, truncat\w+",
    ),
    "meta-tensor": Topic(r"meta (?:device|tensor|param\w*), device meta", r"materiali\w+"),
    "recompute-mismatch": Topic(r"checkpoint error", r"recomput\w+, error", r"utils[/\\]checkpoint\.py in unpack"),
    "loss-without-gradient": Topic(
        r"grad fn, no trainable, nothing to (?:optimi[sz]e|train), not requires? grad\w*, loss must be a scalar",
        r"frozen, trainable, param\w*, requires? grad\w*, no|all|zero|empty, detach\w*",
    ),
    "sharded-parameter": Topic(
        r"d tensor, flat param\w*, unshard\w*, (?:same|different) mesh(?:es)?, ds (?:status|numel|summary|active|id)",
        r"shard\w*, partition\w*, mesh, fsdp\d?|zero 3, param\w*|weight, gather\w*, assertion|index error",
        SHARDING_CODE,
    ),
    "collective-mismatch": Topic(
        r"(?:differ|mismatch|inconsistent)\w* (?:\w+ ){0,4}(?:across|between|among) (?:all )?(?:rank|gpu|processe)",
        r"rank, collective|all (?:gather|reduce), differ\w*|mismatch\w*|sync",
    ),
    "more-ranks-than-gpus": Topic(
        r"(?:insufficient|not enough) (?:\w+ )?(?:gpu|device)s, resource pool, placement group, "
        r"cuda [1-9] is not avail\w+",
        r"gpus|devices, available|visible, request\w+|required, only \d+|exceed\w*|(?:more|larger|greater) than",
    ),
    "no-gpu-visible": Topic(
        r"only works on nvidia, get device count, no (?:\w+ )?(?:gpu|accelerator)",
        r"gpu|cuda, not (?:available|found|detected)|unavailable, driver|nvml",
    ),
    "unsupported-on-device": Topic(
        r"compute capability, sm ?\d\d+, ampere|hopper|turing|volta|blackwell, [vpah]100|t4, tensor core, gfx\d+, "
        r"aclnn, "
        r"(?:on|for) (?:windows|mac ?os|wsl)",
        r"unsupported|not (?:\w+ )?(?:support|implement|available)\w*|only support\w*, "
        r"mps|npu|xpu|rocm|hip|cpu|gloo|uva, gpu|device|hardware|platform|architecture, backend|kernel|build, "
        r"flash attention|head ?dim\w*",
    ),
    "rendezvous-failed": Topic(
        r"dist store error, rendezvous, tcp store, master (?:addr|port), gaierror|name or service, errno 98, ifname",
        r"connect\w*|reach, port|address|host|socket, refused|unreachable|in use, rank|node|cluster|store",
        r" in (?:init_process_group|\w*rendezvous\w*|_create_c10d_store)$",
    ),
    "download-failed": Topic(
        r"botocore|boto3|s3fs|gcsfs|gdown|kaggle|modelscope hub|huggingface hub, "
        r"aiohttp|httpx|urllib\d?|ssl|requests exc\w+, "
        r"server disconnected, client has been closed, file metadata error, rate limit\w*",
        r"download\w*|fetch, retries|attempts, connect\w*, url|https?|endpoint|hub, proxy|network|internet, "
        r"timed out|timeout",
        r"download|huggingface_hub|urllib|torch[/\\]hub",
    ),
    "compile-failed": Topic(
        r"torch (?:jit|dynamo|inductor|compile), dynamo, inductor, compiled (?:with|function|graph), "
        r"(?:to|not) compile, "
        r"compilation|jit build, graph break, erase node, cuda ?graph\w* (?:\w+ ){0,5}captur\w+, stream is capturing",
        r"triton, graph, trac(?:e|ing), fake tensor|symbolic|guard, kernel, error",
        COMPILER_CODE,
    ),
    "unpicklable-for-workers": Topic(
        r"crossing process, serialize the (?:argument|function|actor), pickling error",
        r"pickl\w+|serializ\w+, worker|process|spawn|actor",
        r"multiprocess\w*[/\\](?:reduction|popen)",
    ),
    "unsaveable-state": Topic(
        r"json serializable, cannot represent, global plan, (?:cannot|can t|unable to|failed to) save",
        r"sav(?:e|ed|ing), serializ\w+|pickl\w+, value error|not implemented error",
        SAVING_CODE,
    ),
    "corrupt-checkpoint": Topic(
        r"eof while parsing, not a (?:\w+ )?checkpoint, "
        r"(?:checkpoint|weights?|state dict\w*) (?:\w+ ){0,12}(?:corrupt\w*|damaged)",
        r"checkpoint|safetensors|ckpt, truncated|incomplete|header|magic, "
        r"decode error|unpickling error|expected value at",
        r"serialization\.py in _?(?:legacy_)?load|tokenization_\w+\.py in (?:__init__|_?from_pretrained)",
    ),
    "checkpoint-mismatch": Topic(
        r"state dict, optimizer state, saved (?:state|adapter|model|checkpoint), rng state, "
        r"(?<!gradient.)(?<!activation.)(?<!utils.)checkpoint",
        r"resum\w+|restor\w+, load\w*, keys|weights, (?:mis)?match\w*|differ\w*|missing|unexpected|invalid, pretrained",
        LOADING_CODE,
    ),
    "corrupt-sample": Topic(
        r"(?:corrupt\w*|damaged|broken|unreadable) (?:image|video|audio|jpe?g|sample|file), decord|libsndfile|libpng, "
        r"(?:to|not|error) (?:load|read|open|decod|fetch)\w* (?:the )?(?:image|video|audio), audio loading error, "
        r"inflate, "
        r"nframes, (?:suitable|image ?io) reader, bad header",
        r"decod\w+|read\w*, image|video|audio|frame|jpe?g|png|tiff?|mp4|wav, fail\w*|invalid|cannot|not valid, "
        r"codec|header, os error",
        rf"[/\\](?:{DECODERS})(?:[/\\](?!ImageDraw|ImageFont)|\.py)",
    ),
    "empty-dataset": Topic(
        r"(?:no|0|zero) (?:\w+ )?(?:sample|image|example|row|item|batche|episode)s, filtered out, "
        r"number of (?:sample|image|example|batche)s is 0",
        r"empty|is 0|too small|not enough|too few|at least one, data(?:set|loader)?|samples|split",
    ),
    "sequence-too-long": Topic(
        r"too long, context (?:length|window)",
        r"(?:seq\w*|prompt|input|model|max) len\w*, exceed\w*|longer|more than, max\w*|limit|length, token|prompt",
    ),
    "tokenizer-setup": Topic(
        r"(?:chat|response|instruction) template, (?:pad|eos|bos|unk|sep|mask|special|padding|start) token, "
        r"padding side",
        r"tokenizer, vocab\w*, token",
    ),
    "label-out-of-range": Topic(
        r"values in target", r"label|target, class(?:es)?|categor\w+, range|bounds|exceed\w*|negative"
    ),
    "missing-package": Topic(
        r"(?:transformer engine|apex|deepspeed|triton|xformers|vllm|flash attn|liger\w*|te) is (?:not available|"
        r"required), "
        r"requires (?:triton|apex|transformer engine), tiktoken failed, (?:not|to) (?:be )?import(?:ed)?",
        r"import\w*, module|package|library, not (?:available|found)|missing",
    ),
    "version-conflict": Topic(
        r"(?:backward|forward) compatib\w+, same name and overload, api (?:has )?changed, (?:old|new)er release, "
        r"unrecognized configuration class",
        r"version|release, \d+\.\d+\.\d+, needs?|requires?|incompatible|compatible, found|installed, "
        r"deprecated|legacy|old|newer",
    ),
    "missing-file": Topic(
        r"errno\s=\s2, file name too long, (?:unable to|not|failed to) open file, recognize scene type",
        r"path, file|dir|directory|folder, not (?:be )?(?:found|exist\w*)|n t exist\w*, not found path",
    ),
    "device-mismatch": Topic(
        r"(?:same|different|wrong) (?:device|gpu)", r"cpu, cuda, device, expect\w*|must|but, tensor"
    ),
    "dtype-mismatch": Topic(
        r"d(?:ata)? ?type, scalar type, promot\w+, (?:long|float|half|double|byte|bool) tensor, b?float(?:16|32|64)",
        r"float8|u?int(?:8|32|64), bf16, fp(?:8|16|32), half|double|long, float, precision|autocast|cast\w*, "
        r"expect\w*|must be, but",
    ),
    "shape-mismatch": Topic(
        r"shape, n?dim(?:ension)?, channels, torch size, \d ?d tensor, broadcast\w*(?! from), with a sequence, "
        r"argument \d is (?:long|short)er, one element tensors",
        r"size|length|number of, "
        r"not (?:match|equal)\w*|mismatch\w*|differ\w*|identical|inconsistent|same|divide|wrong, "
        r"tensor|array|input|feature|heads, got \d+|\d+ (?:vs|and) \d+",
    ),
    "dataset-format": Topic(
        r"annotation, column, caption, formatting func, role, chosen|rejected, y true|multilabel|populated class, "
        r"sampl(?:e|ing) rate|sr, encode input, b ?box(?:es)?, text target, data source",
        r"data(?:set)?, sample|example|record|row|batch, label|target, image|text|audio|message|conversation|prompt, "
        r"field|feature|key|table|format\w*, missing|contain\w*",
        rf"{SAMPLE_CODE}|{DATA_CODE}|roidb",
    ),
    "invalid-configuration": Topic(
        r"mutually exclusive|simultaneously, (?:not supported|incompatible|not compatible) (?:with|when), "
        r"one of|choose from, registry|registered, no such option, "
        r"(?:config\w*|validation|argument|usage|toml decode) (?:error|exception), "
        r"voluptuous|draccus|omegaconf|yaml|hydra, "
        r"init process group, (?<=--)[a-z]+, (?<==)(?:true|false|none), environment variable",
        r"config\w*|cfg|args|argument|option|flag|setting, specif\w+|set|pass(?:ed)?|provide\w*, enabl\w+|disabl\w+, "
        r"must|should|requires?|required|cannot|can t|please, exceed\w*|(?:great|larg|small)er than, "
        r"unknown|unrecognized|invalid|unsupported|not support\w*|only, "
        r"optimizer|scheduler|strategy|callback, warmup|steps|epochs|num classes, "
        r"parallel\w*|fsdp\d?|deepspeed|zero|offload\w*, "
        r"q?lora|peft|adapter|quantiz\w+",
        rf"^(?=.*(?:{IN_LIBRARY})).*(?:{OPTION_CODE})",
    ),
}


def likeliest_topic(error: str, frames: Sequence[str]) -> str | None:
    """Return the cause with the most points for "TypeName: message", if it has enough."""
    words = re.sub(_BETWEEN_WORDS, " ", re.sub(_PATH, " path ", error)).lower()
    points = {cause: topic.points(words, frames) for cause, topic in TOPICS.items()}
    best = max(points, key=points.__getitem__)
    return best if points[best] >= _ENOUGH else None


def _count(terms: str, words: str) -> int:
    return sum(term.search(words) is not None for term in _compiled(terms))


@functools.cache
def _compiled(terms: str) -> list[re.Pattern[str]]:
    expressions = (term.replace(" ?", r"[\W_]*").replace(" ", r"[\W_]+") for term in terms.split(", "))
    return [re.compile(rf"(?<![a-z])(?:{expression})s?(?![a-z\d])") for expression in expressions]
