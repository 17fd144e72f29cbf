"""The rules that guess a cause from an error's type, its message and the code that has raised it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from relight.incidents.causes.schema import IN_LIBRARY, innermost
from relight.incidents.causes.vocabulary import (
    ABSENT,
    CHANGED_KEYWORDS,
    CHECK,
    DATA_CODE,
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
    PATCHED_CODE,
    PATH,
    PLAIN_BUG,
    READING_CODE,
    RECORDS,
    REFUSED,
    SAMPLE_CODE,
    SAMPLES,
    SHAPE,
    SHARDING_CODE,
)

_LAST_FRAMES = 8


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
        return placed and all(re.search(expression, text, re.IGNORECASE | re.MULTILINE) for expression, text in parts)


# The first rule that fits wins, so what a message is about comes before how it complains, and that before its place.
RULES = {
    "a shape with too few or too many dimensions": Rule(
        "shape-mismatch", r"values to unpack|tuple index out of range", source=r"= ?\S+\.(?:shape|size\(\))|\.shape\[\d"
    ),
    "a kernel whose import failed": Rule(
        "missing-package", r"^(?:Type|Attribute)Error: .NoneType", source=rf"{KERNEL}[.(]"
    ),
    "a kernel that was never imported": Rule("missing-package", rf"^NameError: name .{KERNEL}"),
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
        r"^TypeError: .*\b(?:DynamicCache|BatchEncoding|(?-i:Column))\b(?:.*(?:subscriptable|item assignment)|$)",
    ),
    "a library's class takes other arguments": Rule(
        "version-conflict",
        rf"^TypeError: (?:(?-i:{LIBRARY_CLASS})\.\w+\(\) (?:got|takes|missing)|got an unexpected|"
        rf".* takes 0 positional)",
    ),
    "a setting of another type": Rule(
        "invalid-configuration",
        r"^TypeError: .*(?:not supported between|unsupported operand|multiply sequence).*'(?:str|float)'",
        r"torch[/\\]optim|training_args|optimization\.py|deepspeed[/\\]runtime[/\\](?:config|lr_sched)",
    ),
    "text that is not in the expected form": Rule(
        "dataset-format",
        r"^ValueError: (?:invalid literal|could not convert string|.* is not in list)|JSONDecodeError|"
        r"^TypeError: (?:(?:string|list) indices must be|can only concatenate)|"
        r"^AttributeError: '(?:str|list|dict)' object",
        within=rf"{DATA_CODE}|{READING_CODE}|{SAMPLE_CODE}",
    ),
    "a line with too few or too many fields": Rule(
        "dataset-format",
        r"values to unpack|list index out of range",
        rf"{DATA_CODE}|{READING_CODE}|pycocotools",
        source=r"split\(|\[[1-9]\]|^for |\b(?:line|row)\b|^\w*$",
    ),
    "a sample with None in it": Rule(
        "dataset-format", r"^(?:Type|Value)Error: .*NoneType", r"collat|chat_template|<template>|_base\.py in pad$"
    ),
    "a token that is None": Rule(
        "tokenizer-setup", r"^TypeError: .*(?:padding_value.*NoneType|NoneType.*padding_value)"
    ),
    "a loop that never ran": Rule(
        "empty-dataset", r"^UnboundLocalError: .*'(?:current_batch|batch(?:_idx)?|step|i|idx|it|iteration)'"
    ),
    "the first or the largest of no samples": Rule(
        "empty-dataset",
        r"^IndexError: list index|(?:is an empty sequence|iterable argument is empty)",
        source=r"\b(?:\w*data\w*|samples|images|imgs|files|lengths)(?:\[0\]|\))",
    ),
    "a record lacks an element": Rule("dataset-format", r"^AttributeError: 'NoneType'.*'text'$|ElementTreeParseError"),
    "a list or dict in place of a dataset": Rule(
        "dataset-format", r"^AttributeError: '(?:list|dict|DataFrame)' .* '(?:map|column_names|features)'"
    ),
    "a mean over nothing": Rule(
        "empty-dataset",
        r"^ZeroDivisionError",
        source=r"[/%]=? *(?!.*(?:warm_?up|decay))"  # A warm-up or decay of 0 steps comes from a setting.
        r"\(*(?:float\()?(?:len\(|[\w.]*(?:count|cnt|num_|total|size|steps?\b|batch|iter|sample|_n\b))",
    ),
    "a hook with other arguments": Rule(
        "version-conflict",
        r"^TypeError: (?:\w+\.)?(?:on_\w+|\w+_step|\w+_epoch_end|configure_\w+|_maybe_log\w+|_save_checkpoint)\(\) "
        r"(?:missing|takes|got an)",
    ),
    "an argument that a model no longer passes on": Rule(
        "version-conflict",
        r"^TypeError: .*NoneType",
        source=r"= position_embeddings|past_key_values?\[|cache_position\[|position_ids\[",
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
    "code that was written against a library's insides": Rule(
        "version-conflict", r"^(?:Attribute|Type|Index|UnboundLocal|Syntax)Error", PATCHED_CODE
    ),
    "one library hands another a plain value": Rule(
        "version-conflict",
        r"^AttributeError: '(?:list|dict|int|bool)' object has no attribute '(?:keys|items|to_dict|\w*type)'",
        r"transformers[/\\](?:modeling|configuration|generation|tokenization)|parallel[/\\]_functions",
    ),
    "a checkpoint that is not what its reader takes it for": Rule(
        "checkpoint-mismatch",
        r"^KeyError: (?!None)|^TypeError: .(?!NoneType).*not subscriptable|^AttributeError: 'NoneType'.*'(?:pop|items|"
        r"keys|get)'",
        source=r"(?:checkpoint|ckpt|state_dict|params_dict|resume_state)\w*(?:\[(?![^=]*\] = )|\.pop)|"
        r"load_state_dict\(",
    ),
    "an extension of another commit": Rule(
        "version-conflict", r"values to unpack|unexpected keyword|__new__\(\) missing", r"gaussian_renderer"
    ),
    "a plain bug": Rule(None, PLAIN_BUG),
    "a library's class lacks an attribute": Rule(
        "version-conflict", rf"^AttributeError: (?:type object )?.(?-i:{LIBRARY_CLASS}). (?:object )?has no attr"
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
        r"[<>]= ?v?\d+\.\d+\.\d|please update(?! (?:the|your) data)|pip install (?:-U|--upgrade)|"
        r"install \S+ from (?:main|source)|Could not find module \S+ in|^pydanticerrors|"
        r"validation errors? for InitSchema|Unsloth: .*(?:failed to (?:patch|create dynamic)|file a bug)|"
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
        rf"^\w*(?:Distribution|Package|Dependency)NotFound|_cuda module is not found|{NOT} load \w+ library|"
        r"^AssertionError: assert (?:(?-i:HAVE_\w+|\w+_AVAILABLE)$|is_\w+_available)",
    ),
    "a tracker's error": Rule("tracker-failed", r"^(?:wandb|mlflow|comet|neptune|clearml|swanlab)\w*:"),
    "a download that failed": Rule("download-failed", rf"(?:{NOT}|unable to|fail\w*|error) (?:\w+ ){{0,5}}download"),
    "no GPU": Rule(
        "no-gpu-visible",
        rf"{CHECK}(?:\bno (?:\w+ )?(?:gpus?|cuda)\b|\b(?:gpus?|cuda)(?: \w+)? (?:is |are )?(?:not available|required)|"
        r"cuda\.is_available|requires (?:a |an )?(?:cuda|(?:nvidia )?gpu)\W*$)|NVMLError_(?:Library|Driver)Not",
    ),
    "an assert that there are samples": Rule(
        "empty-dataset",
        r"^AssertionError",
        source=r"(?:num_samples|len\(\S*(?:data|samples|images|imgs|file)\S*\)) (?:>|!= 0)",
    ),
    "no samples": Rule(
        "empty-dataset",
        rf"{CHECK}(?:\b(?:no|0|zero) (?:\w+ )?{SAMPLES} (?:\w+ )?(?:found|left|available|loaded|in|from)\b|"
        rf"\b(?:found|has|contains) (?:no|0) (?:\w+ )?{SAMPLES}\b|empty (?:data|train)|"
        rf"{SAMPLES} (?:\w+ )?{NOT} be (?:an )?empty|"
        rf"data\w* .{{0,40}}(?:is empty|length 0)|{NOT_FOUND} any (?:\w+ )?{SAMPLES}|no (?:inputs|files) (?:to|found)|"
        rf"\bnot enough (?:\w+ )?{SAMPLES}|data\w* .{{0,40}}(?:too small|(?:smaller|less|fewer) than .{{0,20}}batch)|"
        r"with 0 sample|no samples are taken)",
    ),
    "a tokenizer lacks something": Rule(
        "tokenizer-setup",
        rf"{CHECK}(?:\b(?:tokenizer|processor|chat.template|(?:pad|eos|bos|mask)(?:ding)?.token\w*)\b.{{0,60}}"
        rf"(?:{ABSENT}|{NOT} (?:set|defined|none)|must (?:be|have)|has no|is none)|"
        r"\b(?:no|set|define|missing) .{0,20}(?:chat.template|(?:pad|eos|start)(?:ding)?.token)|special tokens?\b|"
        r"chat.template)",
    ),
    "labels beyond the classes": Rule(
        "label-out-of-range",
        rf"{CHECK}\b(?:labels?|targets?|(?:class|category).ids?)\b(?!.*length).{{0,40}}"
        r"(?:(?:in|out of|possible) (?:the )?range|exceed|not in \[|must be <)",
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
        rf"not an? (?:valid |existing )?(?:file|dir|folder|path))|is not a valid (?:file|dir|folder|path)|"
        rf"(?:{NOT_FOUND}|{NOT} open|\bno) (?:\S+ ){{0,3}}\S*{PATH}|"
        r"\.(?:exists|is_?file|is_?dir)\(|\b(?:image|dataset|weights) not found|Error opening .*System error)",
    ),
    "a file that cannot be decoded": Rule(
        "corrupt-sample",
        rf"(?:{NOT}|unable to|failed to|error) (?:read|decod|load)\w* .{{0,200}}"
        rf"\.{MEDIA}|\.{MEDIA}\b.{{0,30}}(?:corrupt|damaged|is not a \w+ file)|"
        r"(?:corrupt\w*|damaged|broken|unreadable) (?:image|video|audio|jpe?g|sample)|^\w*(?:Audio|Video)\w*(?:Load|"
        r"Decod)|"
        r"read data \(.*failed",
    ),
    "a checkpoint that differs": Rule(
        "checkpoint-mismatch",
        rf"{CHECK}(?:(?<!utils\.)\b(?:checkpoint|state.dict|pretrained weights)\b.{{0,80}}(?:{DIFFERS}|into a model)|"
        r"(?:missing|unexpected|unused) (?:\w+ )?(?:keys|weights)|(?:keys|weights) (?:are|were) (?:missing|not)|"
        r"invalid (?:\w+ )?checkpoint|(?:nothing to|cannot|can't|unable to) resume|RNG state)",
    ),
    "a length above a limit": Rule(
        "sequence-too-long",
        rf"{CHECK}(?:(?:length(?! \(\d+\) exceeds dim)|seq_?len|tokens)\b.{{0,60}}"
        r"(?:exceed|(?:longer|larger|greater) than|too long)|too long for|increas\w+ \W?max_(?:seq_)?len|"
        r"max_tokens must be at least 1)",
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
        r"the same type as|half precision|unsafe to autocast|handle this data type|"
        r"only supports? .{0,20}(?:floats|fp16|bf16))",
    ),
    "ranks that do not add up": Rule("invalid-configuration", rf"{CHECK}(?:parallel dims|world.size \W?\d)"),
    "another shape": Rule(
        "shape-mismatch",
        rf"{CHECK}(?:{EXPECTED}.{{0,60}}{SHAPE}|{SHAPE}.{{0,80}}(?:{EXPECTED}|==)|\.size\(\S*\) ==|"
        rf"\bsizes?\b.{{0,60}}(?:{NOT} match|differ\b)|same size|at least \dD|{SHAPE}.{{0,80}}{NOT} match|"
        rf"{NOT} (?:be )?broadcast|"
        rf"(?:tensor|input|image|feature|output)s? (?:has )?(?:wrong size|sizes? {EXPECTED})|"
        r"inconsistent numbers of|axes don't match)|^\w*EinopsError|boolean index did not match",
    ),
    "an assert on sizes": Rule(
        "shape-mismatch", r"^AssertionError: assert\W.*(?:\b[hw] \* [hw]\b|(?:shape|size)\S* (?:[%=]|is ))"
    ),
    "an index beyond an array": Rule(
        "index-out-of-range", r"^IndexError: .*\bind(?:ex|ices)\b.*out of bounds|index k out of range"
    ),
    "a launcher's variable": Rule("rendezvous-failed", r"\b(?-i:(?:LOCAL_)?RANK|WORLD_SIZE|MASTER_(?:ADDR|PORT))\b"),
    "a key that names a weight": Rule(
        "checkpoint-mismatch", r"^KeyError: .*(?:\.(?:weight|bias|running_\w+|lora_\w+)\b|exp_avg|state_dict)"
    ),
    "an optimizer's state lacks an entry": Rule("checkpoint-mismatch", r"^KeyError: '", r"[/\\]optim[/\\]"),
    "a state dict taken for a model": Rule(
        "checkpoint-mismatch",
        r"^AttributeError: '(?:collections\.)?(?:Ordered)?dict' .* '(?:eval|train|cuda|state_dict)'",
    ),
    "a choice that is in no table": Rule(
        "invalid-configuration",
        r"^KeyError",
        source=r"\[(?:self\.)?(?:args|cfg|config|opt)\b|globals\(\)\[|^raise KeyError\(key\) from None",
    ),
    "a field that the script reads from a record": Rule(
        "dataset-format",
        r"^KeyError",
        source=r"\b(?:examples?|row|record|item|sample|ann|anno|df|\w*(?:class|label|symbol|word)_?(?:to|2)\w+)\[",
    ),
    "a configuration lacks a key": Rule(
        "invalid-configuration", r"^KeyError: (?!None)", source=r"(?:config|cfg|opt|hyp|environ)\w*\[(?![^=]*\] = )"
    ),
    "a configuration lacks an entry": Rule(
        "invalid-configuration",
        r"^AttributeError: .(?:EasyDict|ConfigDict|CfgNode|DictConfig|AttrDict|Munch|HParams)\b",
    ),
    "a record lacks a field": Rule("dataset-format", rf"^KeyError: .(?:{FIELDS}).$", rf"^$|{IN_LIBRARY}"),
    "a tracker's own frame": Rule("tracker-failed", "", r"[/\\](?:wandb|mlflow|tensorboardX?|comet_ml|swanlab)[/\\]"),
    "a server on this machine": Rule(None, r"connect.*(?:localhost|127\.0\.0\.1)"),
    "a name that is not among the choices": Rule(
        "invalid-configuration",
        r"\b(?:unknown|unrecognized|unsupported|invalid|undefined|non-existent) (?:\w+ )?(?:task|model|template|recipe|"
        r"dataset|arch\w*|loss|metric|method|mode|choice|key)\b|"
        r"(?:is|are) not (?:a )?valid|\w: '[\w.-]+' not in \[|(?:must|should|has to) be (?:one of|either|in \W)|"
        r"choose from|"
        rf"(?:available|supported|valid) \w+ (?:are|is)|{NOT_FOUND} requested|"
        r"^(?:Value|Assertion|NotImplemented)Error: (?:unknown|unrecognized|unsupported) |^ValueError: .*\W--[a-z]|"
        r"no such option|error locating target|Config \S+ not found|"
        rf"{NOT} (?:in the \S+ registry|registered)|found in \S+ registry|"
        r"(?:template|model|dataset|environment) \S+ does(?: not|n.t) exist",
    ),
    "an error while a checkpoint is loaded": Rule(
        "checkpoint-mismatch", r"^(?:KeyError: (?!None)|AssertionError|IndexError)", LOADING_CODE
    ),
}

# For an error whose terms point to no cause.
BROAD_RULES = {
    "a text file that ends inside a character": Rule(
        "corrupt-sample", r"^UnicodeDecodeError: .*unexpected end of data"
    ),
    "bytes that are not in the expected encoding": Rule("text-encoding", r"^Unicode(?:De|En)codeError"),
    "an error while a sample is prepared": Rule(
        "dataset-format", r"^(?:(?:Value|Assertion)Error|Exception)\b|^KeyError: ['\"]", within=SAMPLE_CODE
    ),
    "a demand on an option": Rule(
        "invalid-configuration", rf"^(?!(?:Type|Attribute|Index)Error|KeyError: \S+$)(?=.*{OPTION}).*{DEMANDS}"
    ),
    "a demand on a named value": Rule("invalid-configuration", rf"^ValueError: (?=.*(?:`\w|[a-z]_[a-z])).*{DEMANDS}"),
    "an assert on the options": Rule(
        "invalid-configuration", r"^AssertionError: assert .*(?:args\.|cfg|config|dist\w*\.is_initialized)"
    ),
    "a check of data": Rule("dataset-format", r"^(?:Value|Assertion)Error: |^KeyError: ['\"]", rf"{DATA_CODE}|roidb"),
    "a key of sharded weights": Rule("sharded-parameter", r"^(?:Runtime|Key)Error", SHARDING_CODE),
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
    "a wait that ran out": Rule("hang", r"^\w*TimeoutError"),
    "a refusal": Rule(
        "invalid-configuration",
        rf"{ON_PURPOSE}.*(?:{REFUSED}|only (?:support|work|available|be used)|is required|already been initialized|"
        r"must inherit|(?:please|must|need to|have to) (?:specify|provide|pass)|you (?:passed|specified|set|selected)|"
        r"(?:must|should) be (?:specified|provided)|\bconfigs?\b|\badapter\b|\benable_\w|please (?:set|use|enable|"
        r"disable))",
    ),
}


def first_to_fit(rules: Mapping[str, Rule], message: str, frames: Sequence[str], source: str) -> Rule | None:
    return next((rule for rule in rules.values() if rule.fits(message, frames, source)), None)
