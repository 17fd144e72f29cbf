"""Guessing the cause of an exception that has no known wording, from its type, its words and where it was raised."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from relight.incidents.causes.schema import IN_LIBRARY, innermost
from relight.incidents.causes.vocabulary import (
    ABSENT,
    CHANGED_KEYWORDS,
    CHECK,
    COMPILER_CODE,
    DATA_CODE,
    DECODERS,
    DEMANDS,
    DIFFERS,
    DTYPE,
    EXPECTED,
    FIELDS,
    KERNEL,
    LIBRARY_CLASS,
    LOADING_CODE,
    MEDIA,
    MODULES,
    NO_NUMERICS,
    NOT,
    NOT_FOUND,
    ON_PURPOSE,
    OPTION,
    OPTION_CODE,
    OWN_MODULES,
    PATH,
    PLAIN_BUG,
    READING_CODE,
    RECORDS,
    REFUSED,
    SAMPLES,
    SHAPE,
    SHARDING_CODE,
)

_MAX_CHARACTERS = 600
_LAST_FRAMES = 6


@dataclass(frozen=True)
class Rule:
    """A kind of exception, and the cause that it probably has. Its regular expressions ignore case."""

    cause: str | None
    message: str  # for "TypeName: message"
    frame: str = ""  # for the innermost frame, as "FILE in FUNCTION"; without a traceback that is empty
    source: str = ""  # for the last line of code that the traceback shows
    within: str = ""  # for any of the last frames, each on a line of its own
    in_library: bool = False  # the innermost frame must not be the user's own

    def fits(self, message: str, frames: Sequence[str], source: str) -> bool:
        frame, last_frames = innermost(frames), "\n".join(frames[-_LAST_FRAMES:])
        parts = ((self.message, message), (self.frame, frame), (self.source, source), (self.within, last_frames))
        placed = not self.in_library or re.search(IN_LIBRARY, frame) is not None
        return placed and all(re.search(expression, text, re.IGNORECASE) for expression, text in parts)


# The first rule that fits wins, so what a message is about comes before how it complains, and that before its place.
RULES = {
    "a shape unpacked into too few or too many names": Rule(
        "shape-mismatch", r"values to unpack", source=r"= \S+\.(?:shape|size\(\))"
    ),
    "no records to unpack": Rule("empty-dataset", r"values to unpack \(expected \d+, got 0", DATA_CODE),
    "a kernel whose import failed": Rule(
        "missing-package",
        rf"^(?:NameError: name .{KERNEL}|(?:Type|Attribute)Error: .NoneType)",
        source=rf"{KERNEL}[.(]",
    ),
    "a library that fails on import": Rule(
        "version-conflict",
        r"^(?:Type|Syntax|Indentation|Attribute|Key)Error|^ImportError: cannot import|already|multiple times|duplicate",
        r" in <module>$",
        in_library=True,
    ),
    "a library's function takes other arguments": Rule(
        "version-conflict",
        r"^TypeError: .*(?:unexpected keyword|takes \d+ positional|argument: 'task')",
        source=rf"(?<![\w.])(?:(?:{MODULES})\.[\w.]+|{LIBRARY_CLASS})\(",
    ),
    "a library's class is used in an old way": Rule(
        "version-conflict",
        r"^TypeError: .*\b(?:DynamicCache|BatchEncoding|Column)\b.*(?:subscriptable|item assignment)",
    ),
    "a setting of another type": Rule(
        "invalid-configuration",
        r"^TypeError: .*(?:not supported between|unsupported operand|multiply sequence).*'(?:str|float)'",
        r"torch[/\\]optim|training_args|optimization\.py",
    ),
    "text that is not in the expected form": Rule(
        "dataset-format",
        r"^ValueError: (?:invalid literal|could not convert string|.*values to unpack)|JSONDecodeError|"
        r"^TypeError: (?:(?:string|list) indices must be|can only concatenate)|^AttributeError: '(?:str|list)' object",
        within=rf"{DATA_CODE}|{READING_CODE}",
    ),
    "a record lacks an element": Rule("dataset-format", r"^AttributeError: 'NoneType'.*'text'$|ElementTreeParseError"),
    "a mean over nothing": Rule(
        "empty-dataset",
        r"^ZeroDivisionError",
        source=r"[/%]=? *\(*(?:float\()?(?:len\(|[\w.]*(?:count|cnt|num_|total|size|steps?\b|batch|iter|sample|_n\b))",
    ),
    "a hook with other arguments": Rule(
        "version-conflict",
        r"^TypeError: (?:\w+\.)?(?:on_\w+|\w+_step|\w+_epoch_end|configure_\w+|_maybe_log\w+|_save_checkpoint)\(\) "
        r"(?:missing|takes|got an)",
    ),
    "an argument that a model no longer passes on": Rule(
        "version-conflict",
        r"^TypeError: .*NoneType",
        source=r"= position_embeddings|past_key_values?\[|cache_position\[",
    ),
    "a tokenizer without its file": Rule("missing-file", r"^TypeError: .*PathLike.*NoneType", r"tokenization_"),
    "a search that found no file": Rule("missing-file", r"^(?:Index|Value)Error", source=r"glob\(|listdir\("),
    "a library takes a method for a value": Rule(
        "version-conflict", r"^TypeError: '(?:method|function|property)' object is not", in_library=True
    ),
    "settings that a library has since frozen": Rule("version-conflict", r"^(?:dataclasses)?FrozenInstanceError"),
    "an enum without a newer member": Rule(
        "version-conflict", r"^AttributeError: (?-i:[A-Z][A-Z0-9_]+)(?:$|\. Did you)"
    ),
    "a plain bug": Rule(None, PLAIN_BUG),
    "an assert that values are finite": Rule(
        "non-finite", r"^AssertionError: assert .*is_?(?:nan|inf|finite)\b|^FloatingPointError"
    ),
    "too little GPU memory": Rule(
        "gpu-out-of-memory",
        r"(?:not enough|insufficient|limited|no|negligible|out of) (?:\w+ )?"
        r"(?:(?:gpu|device|cuda) (?:video )?(?:memory|ram)|vram)|RESOURCE_EXHAUSTED",
    ),
    "a check of ZeRO-3": Rule("sharded-parameter", r"\bds_(?:status|numel|summary|active_sub_modules)"),
    "a library's class lacks an attribute": Rule(
        "version-conflict", rf"^AttributeError: (?:type object )?.(?-i:{LIBRARY_CLASS}). (?:object )?has no attr"
    ),
    "a library's class takes other arguments": Rule(
        "version-conflict", rf"^TypeError: (?-i:{LIBRARY_CLASS})\.\w+\(\) got an unexpected"
    ),
    "a package lacks a name": Rule(
        "version-conflict",
        rf"^AttributeError: module .(?!{OWN_MODULES})|^ImportError: cannot import name \S+ from .(?!{OWN_MODULES})"
        r"[\w.]+.(?: \(unknown location\))?$|^AttributeError: (?:can't set attribute|property .* no setter)",
    ),
    "a keyword that came or went": Rule("version-conflict", rf"unexpected keyword argument .(?:{CHANGED_KEYWORDS})\b"),
    "a model that is newer than the library": Rule(
        "version-conflict",
        r"^KeyError: .(?:llama|qwen|gemma|mistral|mixtral|phi)\w*.$|architectures .* not supported|"
        r"Can't get attribute \S+ on <module '(?!__)",
    ),
    "talk of versions": Rule(
        "version-conflict",
        r"\b(?:up|down)grade\b|(?:newer|older|latest|recent|minimum|higher|unsupported|incompatible) version|"
        rf"\bversions?\b.{{0,60}}(?:required|{REFUSED}|{DIFFERS}|too old)|(?:requires?|needs?) .{{0,40}}\bversion|"
        r"(?:has been|was|is) (?:removed|deprecated|renamed|moved)|no longer (?:supported|available)|"
        r"[<>]= ?v?\d+\.\d+\.\d|please update|pip install (?:-U|--upgrade)|"
        r"\b(?:python|(?:py)?torch|transformers|numpy) v?\d\.\d",
    ),
    "no compiler": Rule(
        "build-tools-missing",
        rf"(?:{NOT_FOUND}|\bno) .{{0,20}}\b(?:compiler|msvc|gcc|nvcc|cmake|cuda toolkit)\b|"
        r"\.h(?:pp)?: No such file",
    ),
    "compiled code that does not load": Rule(
        "library-mismatch",
        r"^(?:Import|OS|Runtime)Error: (?!.*install).*(?:\.(?:so|dll|dylib|pyd)\b|generic_type|C extensions|"
        r"WinError (?:126|127|193|1114)\b)",
    ),
    "talk of installing": Rule(
        "missing-package",
        rf"^(?:Import|ModuleNotFound)Error: (?!cannot import name)|\binstall(?:ed)?\b|{NOT_FOUND} model .\w+_core_|"
        rf"\b(?:package|library|extension|apex|ffmpeg|peft backend)\b.{{0,40}}(?:required|{ABSENT}|not available)|"
        r"(?:requires?|needs?) .{0,40}\b(?:package|library)\b|^LookupError: .*Resource \S+ not found|"
        rf"^\w*(?:Distribution|Package|Dependency)NotFound|_cuda module is not found|{NOT} load \w+ library",
    ),
    "a tracker's error": Rule("tracker-failed", r"^(?:wandb|mlflow|comet|neptune|clearml|swanlab)\w*:"),
    "a download that failed": Rule("download-failed", rf"(?:{NOT}|unable to|fail\w*|error) (?:\w+ ){{0,5}}download"),
    "no GPU": Rule(
        "no-gpu-visible",
        rf"{CHECK}(?:\bno (?:\w+ )?(?:gpus?|cuda)\b|\b(?:gpus?|cuda)(?: \w+)? (?:is |are )?(?:not available|required)|"
        r"cuda\.is_available|requires (?:a |an )?(?:cuda|(?:nvidia )?gpu)\W*$)|NVMLError_(?:Library|Driver)Not",
    ),
    "no samples": Rule(
        "empty-dataset",
        rf"{CHECK}(?:\b(?:no|0|zero) (?:\w+ )?{SAMPLES} (?:\w+ )?(?:found|left|available|loaded|in)\b|"
        rf"\b(?:found|has|contains) (?:no|0) (?:\w+ )?{SAMPLES}\b|empty (?:data|train)|"
        rf"data\w* .{{0,40}}(?:is empty|length 0)|{NOT_FOUND} any (?:\w+ )?{SAMPLES}|no (?:inputs|files) (?:to|found)|"
        rf"\bnot enough (?:\w+ )?{SAMPLES}|data\w* .{{0,40}}(?:too small|(?:smaller|less|fewer) than .{{0,20}}batch)|"
        r"with 0 sample|no samples are taken|len\(\S*(?:data|samples|images|imgs|files)\S*\) (?:> 0|!= 0|>= 1))",
    ),
    "a tokenizer lacks something": Rule(
        "tokenizer-setup",
        rf"{CHECK}(?:\b(?:tokenizer|processor|chat.template|(?:pad|eos|bos|mask)(?:ding)?.token\w*)\b.{{0,60}}"
        rf"(?:{ABSENT}|{NOT} (?:set|defined|none)|must (?:be|have)|has no|is none)|"
        r"\b(?:no|set|define|missing) .{0,20}(?:chat.template|(?:pad|eos|start)(?:ding)?.token)|special tokens?\b)",
    ),
    "labels beyond the classes": Rule(
        "label-out-of-range",
        rf"{CHECK}\b(?:labels?|targets?|class ids?)\b.{{0,40}}"
        r"(?:(?:in|out of) (?:the )?range|exceed|not in \[|must be <)",
    ),
    "a reader of tables or chats": Rule(
        "dataset-format", r"^(?:pyarrowlib|pandaserrors|jinja2\w*(?:Undefined|Template)Error)"
    ),
    "a table lacks a column": Rule("dataset-format", r"^KeyError", r"[/\\](?:pandas|pyarrow|h5py|datasets)[/\\]"),
    "records of another form": Rule(
        "dataset-format",
        rf"{RECORDS}.{{0,80}}(?:{ABSENT}|{EXPECTED}|{REFUSED})|"
        rf"(?:invalid|unknown|unsupported|missing|unexpected|{NOT_FOUND}) .{{0,30}}{RECORDS}|"
        rf"\b(?:dataset|examples?|samples?)\b.{{0,30}}(?:(?:must|should|{NOT}) (?:have|contain|include)|formatted)|"
        r"specify (?:either|exactly one of) \w*input_ids",
    ),
    "a path that is not there": Rule(
        "missing-file",
        rf"^(?:NotA|IsA)DirectoryError|No such file or directory|{CHECK}(?:{PATH}.{{0,120}}(?:{ABSENT}|"
        rf"not a (?:valid )?(?:file|dir|folder|path))|(?:{NOT_FOUND}|{NOT} open|\bno) (?:\S+ ){{0,3}}\S*{PATH}|"
        r"\.(?:exists|is_?file|is_?dir)\(|\b(?:image|dataset|weights) not found|Error opening .*System error)",
    ),
    "a damaged checkpoint": Rule(
        "corrupt-checkpoint", r"\b(?:checkpoint|weights?)\b.{0,80}(?:corrupt|damaged|truncated)"
    ),
    "a file that cannot be decoded": Rule(
        "corrupt-sample",
        rf"(?:{NOT}|unable to|failed to|error) (?:read|decod|load)\w* .{{0,200}}"
        rf"\.{MEDIA}|\.{MEDIA}\b.{{0,30}}(?:corrupt|damaged|is not a \w+ file)",
    ),
    "a checkpoint that differs": Rule(
        "checkpoint-mismatch",
        rf"{CHECK}(?:(?<!utils\.)\b(?:checkpoint|state.dict|pretrained weights)\b.{{0,80}}(?:{DIFFERS}|into a model)|"
        r"(?:missing|unexpected|unused) (?:\w+ )?(?:keys|weights)|(?:keys|weights) (?:are|were) (?:missing|not))",
    ),
    "a length above a limit": Rule(
        "sequence-too-long",
        rf"{CHECK}(?:(?:length(?! \(\d+\) exceeds dim)|seq_?len|tokens)\b.{{0,60}}"
        r"(?:exceed|(?:longer|larger|greater) than|too long)|too long for|increas\w+ \W?max_(?:seq_)?len)",
    ),
    "a device that cannot": Rule(
        "unsupported-on-device",
        rf"{CHECK}(?:{REFUSED}|only support|only available|only be used on|requires?).{{0,50}}"
        r"\b(?:cpu|mps|npu|xpu|rocm|compute capability|sm_?\d+|ampere|hopper|(?:this|your|current) (?:gpu|device)|"
        rf"cuda devices)\b|{CHECK}\b(?:mps|npu|xpu|gpu|device|hardware)\b.{{0,20}}{REFUSED}",
    ),
    "a tensor elsewhere": Rule(
        "device-mismatch",
        rf"{CHECK}(?:(?:expected|must|should|need).{{0,40}}\b(?:on|be) \W?(?:\w+ ){{0,2}}(?:cuda|gpu|cpu|device)|"
        rf"is_cuda|assert .*\.device\b|{DIFFERS} (?:\w+ )?devices?\b|cuda:\d.{{0,30}}(?:cuda:\d|cpu))",
    ),
    "another dtype": Rule(
        "dtype-mismatch",
        rf"{CHECK}(?:{EXPECTED}.{{0,60}}{DTYPE}|{DTYPE}.{{0,60}}{EXPECTED}|convert\w* .*type (?:at::|numpy)|"
        r"the same type as|half precision)",
    ),
    "ranks that do not add up": Rule("invalid-configuration", rf"{CHECK}(?:parallel dims|world.size \W?\d)"),
    "another shape": Rule(
        "shape-mismatch",
        rf"{CHECK}(?:{EXPECTED}.{{0,60}}{SHAPE}|{SHAPE}.{{0,80}}(?:{EXPECTED}|==)|\.size\(\S*\) ==|"
        rf"\bsizes?\b.{{0,60}}{NOT} match|{NOT} (?:be )?broadcast|"
        rf"(?:tensor|input|image|feature|output)s? (?:has )?(?:wrong size|sizes? {EXPECTED})|"
        r"inconsistent numbers of|axes don't match)|^\w*EinopsError",
    ),
    "an assert on sizes": Rule(
        "shape-mismatch", r"^AssertionError: assert\W.*(?:\b[hw] \* [hw]\b|(?:shape|size)\S* (?:[%=]|is ))"
    ),
    "an index beyond an array": Rule(
        "index-out-of-range", r"^IndexError: .*\bind(?:ex|ices)\b.*out of bounds|index k out of range"
    ),
    "a launcher's variable": Rule("rendezvous-failed", r"\b(?-i:(?:LOCAL_)?RANK|WORLD_SIZE|MASTER_(?:ADDR|PORT))\b"),
    "a checkpoint lacks a key": Rule(
        "checkpoint-mismatch", r"^KeyError", source=r"(?:checkpoint|ckpt|state_dict)\w*\[(?![^=]*\] = )"
    ),
    "a key that names a weight": Rule(
        "checkpoint-mismatch", r"^KeyError: .*(?:\.(?:weight|bias|running_\w+|lora_\w+)\b|exp_avg|state_dict)"
    ),
    "a state dict taken for a model": Rule(
        "checkpoint-mismatch",
        r"^AttributeError: '(?:collections\.)?(?:Ordered)?dict' .* '(?:eval|train|cuda|state_dict)'",
    ),
    "a choice that is in no table": Rule(
        "invalid-configuration", r"^KeyError", source=r"\[(?:self\.)?(?:args|cfg|config|opt)\b"
    ),
    "a field that the script reads from a record": Rule(
        "dataset-format", r"^KeyError", source=r"\b(?:examples?|row|record|item|sample|ann|anno|df|\w*class_?to_\w+)\["
    ),
    "a configuration lacks a key": Rule(
        "invalid-configuration", r"^KeyError", source=r"(?:config|cfg|opt|hyp|environ)\w*\[(?![^=]*\] = )"
    ),
    "a configuration lacks an entry": Rule(
        "invalid-configuration",
        r"^AttributeError: .(?:EasyDict|ConfigDict|CfgNode|DictConfig|AttrDict|Munch|HParams)\b",
    ),
    "a record lacks a field": Rule("dataset-format", rf"^KeyError: .(?:{FIELDS}).$", rf"^$|{IN_LIBRARY}"),
    "an error inside a compiler": Rule(
        "compile-failed", r"^KeyError: \('2-|^torch(?:jit|_dynamo|_inductor)|dynamo-optimized"
    ),
    "a compiler's own frame": Rule("compile-failed", "", COMPILER_CODE),
    "a tracker's own frame": Rule("tracker-failed", "", r"[/\\](?:wandb|mlflow|tensorboardX?|comet_ml|swanlab)[/\\]"),
    "an error of the network or a hub": Rule(
        "download-failed",
        r"^(?!.*(?:localhost|127\.0\.0\.1))(?:huggingface_?hub|modelscopehub|aiohttp|httpx|ssl|urllib|requests|kaggle)|"
        r"client has been closed|^FileMetadataError",
    ),
    "a name that is not among the choices": Rule(
        "invalid-configuration",
        r"\b(?:unknown|unrecognized|unsupported|invalid|undefined|non-existent) (?:\w+ )?(?:task|model|template|recipe|"
        r"dataset|arch\w*|loss|metric|method|mode|choice|key)\b|"
        r"(?:is|are) not (?:a )?valid|(?:must|should|has to) be (?:one of|either|in \W)|choose from|"
        rf"(?:available|supported|valid) \w+ (?:are|is)|{NOT_FOUND} requested|"
        r"^(?:Value|Assertion|NotImplemented)Error: (?:unknown|unrecognized|unsupported) |^ValueError: .*\W--[a-z]|"
        r"no such option|error locating target|Config \S+ not found|"
        rf"{NOT} (?:in the \S+ registry|registered)|found in \S+ registry|"
        r"(?:template|model|dataset|environment) \S+ does(?: not|n.t) exist",
    ),
    "a request to set something": Rule(
        "invalid-configuration",
        r"(?:please|must|need to|have to) (?:specify|provide|pass)|you (?:passed|specified|set|selected)|"
        r"(?:must|should) be (?:specified|provided)|mutually exclusive|init_process_group|dist\w*\.is_initialized",
    ),
    "a demand on an option": Rule(
        "invalid-configuration", rf"^(?!(?:Type|Attribute|Index)Error|KeyError: \S+$)(?=.*{OPTION}).*{DEMANDS}"
    ),
    "a demand on a named value": Rule("invalid-configuration", rf"^ValueError: (?=.*(?:`\w|[a-z]_[a-z])).*{DEMANDS}"),
    "an assert on the options": Rule("invalid-configuration", r"^AssertionError: assert .*(?:args\.|cfg|config)"),
    "a parser's or validator's error": Rule(
        "invalid-configuration",
        r"^\w*(?:Config\w*|Validation|Argument|Usage|TomlDecode)(?:Error|Exception)|^voluptuous|^draccus|"
        r"^(?:yaml|omegaconf|hydraerrors(?!Instantiation))|configuration (?:check|error)",
    ),
    "a check while loading a checkpoint": Rule("checkpoint-mismatch", r"^(?:Key|Assertion)Error", LOADING_CODE),
    "a key in the data's code": Rule("dataset-format", r"^KeyError: ['\"]", DATA_CODE),
    "a check of data": Rule("dataset-format", r"^(?:Value|Assertion)Error: ", rf"{DATA_CODE}|roidb"),
    "a check of sharded weights": Rule("sharded-parameter", r"^(?:Assertion|Runtime|Key)Error", SHARDING_CODE),
    "a library's check of its arguments": Rule(
        "invalid-configuration", r"^(?:Value|Assertion)Error|^NotImplementedError: ", OPTION_CODE, in_library=True
    ),
    "a framework's refusal": Rule(
        "invalid-configuration",
        r"^(?:(?:Value|Type|NotImplemented)Error: |Exception: |RuntimeError: Unsloth)",
        NO_NUMERICS,
        source=r"^raise ",
        in_library=True,
    ),
    # Last, an error that was raised on purpose is put down to whatever it mentions.
    "reading a model's file": Rule(
        "corrupt-checkpoint",
        r"DecodeError|UnpicklingError|expected value at line|"
        r"(?:failed|unable) to load (?:the )?(?:checkpoint|weights)\W*$",
        within=r"^$|serialization\.py|tokenization_|from_pretrained|checkpoint",
    ),
    "a text file that ends inside a character": Rule(
        "corrupt-sample", r"^UnicodeDecodeError: .*unexpected end of data"
    ),
    "bytes that are not in the expected encoding": Rule("text-encoding", r"^Unicode(?:De|En)codeError"),
    "writing a checkpoint": Rule(
        "unsaveable-state", r"serializ|pickl|global plan", within=r" in _?save|torch[/\\]distributed[/\\]checkpoint"
    ),
    "a media file's decoder": Rule("corrupt-sample", rf"{ON_PURPOSE}|^OSError", rf"[/\\](?:{DECODERS})[/\\]"),
    "mention of sharding": Rule("sharded-parameter", rf"{ON_PURPOSE}.*(?:DTensor|flat_?param|\bunsharded)"),
    "mention of a checkpoint": Rule(
        "checkpoint-mismatch", rf"{ON_PURPOSE}.*(?<!utils\.)\b(?:checkpoint|state.dict|optimizer state)\b"
    ),
    "mention of a dtype": Rule("dtype-mismatch", rf"{ON_PURPOSE}.*{DTYPE}"),
    "mention of two devices": Rule("device-mismatch", rf"{ON_PURPOSE}(?=.*\bcpu\b).*\bcuda\b"),
    "mention of a shape": Rule(
        "shape-mismatch", rf"{ON_PURPOSE}.*(?:{SHAPE}|torch\.Size|\.size\(|one element|of length \d|_lengths)"
    ),
    "mention of the data": Rule(
        "dataset-format",
        rf"{ON_PURPOSE}.*\b(?:datasets?|labels?|annotations?|columns?|captions?|SR|populated class)\b",
    ),
    "a refusal": Rule(
        "invalid-configuration",
        rf"{ON_PURPOSE}.*(?:{REFUSED}|only (?:support|work|available)|is required|already been initialized)",
    ),
}


def guess(error: str, frames: Sequence[tuple[str, str]] = (), source: str = "") -> str | None:
    """Return the probable cause of "TypeName: message". `frames` are the files and functions above it."""
    error = re.sub(r"^\W*(?:E )?|[ `*”]+$", "", " ".join(error[:_MAX_CHARACTERS].split()))
    error = re.sub(r"^(\w+Error)\([\"']", r"\1: ", error.replace("what():", "RuntimeError:", 1))  # a repr, or C++
    error = re.sub(r"^[\w.]+", lambda name: name[0].replace(".", ""), error)  # the type's module joins its name
    if error.rstrip(":") == "AssertionError" and source.startswith("assert"):
        error = f"AssertionError: {source[:_MAX_CHARACTERS]}"  # a bare assert says only what it checked
    places = [f"{file} in {function}" for file, function in frames]
    return next((rule.cause for rule in RULES.values() if rule.fits(error, places, source[:_MAX_CHARACTERS])), None)
