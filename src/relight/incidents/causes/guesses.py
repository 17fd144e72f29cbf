"""Guessing the cause of an exception that has no known wording, from its type, its words and where it was raised."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from relight.incidents.causes.schema import IN_LIBRARY, innermost

_MAX_CHARACTERS = 600

# Python, NumPy and CUDA say these of a bug in any code, so their words imply nothing.
_PLAIN_BUG = (
    r"^(?:Name|UnboundLocal|Recursion|Indentation)Error|NoneType|values to unpack|unsupported operand|"
    r"object (?:is not|does not support|cannot be interpreted)|not supported between|indices must be|truth value of|"
    r"\w\(\):? (?:takes|missing|argument|received|got multiple)|invalid literal|is not in list|invalid syntax|"
    r"partially initialized|relative import|INTERNAL ASSERT|(?:CUDA|HIP) error|larger sample than|reduction dim"
)

# How a message complains.
_CHECK = r"^(?!KeyError|AttributeError|IndexError)\w+: .*"  # code raised it on purpose
_NOT = r"(?:\bnot|n't|\bcannot|\bnever)"
_ABSENT = rf"(?:{_NOT} (?:be |been )?(?:exists?|found|present|contain|have|include)|missing)"
_NOT_FOUND = rf"(?:{_NOT}|unable to|failed to) (?:find|locate)"
_REFUSED = rf"(?:{_NOT} (?:\w+ )?(?:support|implement|compatible|allowed|available|work)|unsupported|incompatible)"
_DIFFERS = rf"(?:mismatch|(?:{_NOT}|must|should) (?:match|equal)|inconsistent|incompatible|differ|the same)"
_EXPECTED = rf"(?:{_DIFFERS}|expect|(?:must|should|has to) (?:be|have)|invalid|wrong|correct)"
_DEMANDS = (
    rf"(?:{_REFUSED}|{_ABSENT}|{_DIFFERS}|{_NOT} (?:be|use|set|init|valid|a valid|recogni)|"
    r"\b(?:must|should|require[sd]?|needs?|has to|please|cannot|can't|invalid|unknown|unrecognized|only|both)\b)"
)

# What it is about.
_PATH = (
    r"(?:\b(?:files?|path|dir|directory|folder|root|checkpoint)\b|_(?:path|dir|file|root)\b|[/\\][\w.-]+[/\\]|"
    r"\w\.(?:jsonl?|ya?ml|txt|csv|pth?|ckpt|bin|safetensors|np[yz]|pkl|jpe?g|png|wav)\b)"
)
_SAMPLES = r"(?:data|datasets?|samples?|images?|examples|videos|labels|batches|cases|items)"
_RECORDS = (
    r"\b(?:columns?|annotations?|roles?|conversations?|sampl(?:e|ing).rate|(?:data|dataset|label|messages?) format)\b"
)
_FIELDS = (
    r"text|prompt|completion|messages|conversations?|instruction|input|output|response|question|answer|chosen|rejected|"
    r"role|content|from|input_ids|attention_mask|pixel_values|labels?|images?|caption|annotations|categories|info|"
    r"category_id|bbox|segmentation|keypoints|gt_\w+"
)
_SHAPE = r"\b(?:shapes?|n?dim(?:ension\w*|s)?|channels|\d-?D)\b"
_DTYPE = r"(?:\bdtypes?\b|\bb?float\d\d\b|scalar.?type|floating.point)"
_OPTION = (
    r"(?:(?<![\w-])--[a-z]|\w=(?-i:True|False|None)|\b(?:arguments?|options?|flags?|config\w*|settings?|strategy|"
    r"environment variable|optimizer|scheduler|precision|backend|parallel\w*|(?-i:ZeRO)|fsdp\w*|deepspeed|q?lora|peft|"
    r"quantiz\w+|offload\w*|packing|(?:gradient|activation).(?:checkpointing|accumulation)|batch.size|callback)\b|"
    r"\b\w+ type '|"
    r"\b(?:use|enable|num|max|min|n)_[a-z]|[a-z]_(?:size|steps|type|mode|strategy|config|name|ratio|rank|map|args)\b)"
)
_LIBRARY_CLASS = (
    r"(?:\w*(?:SFT|PO|KTO|Seq2Seq))?Trainer|\w*(?:TrainingArguments|Tokenizer(?:Fast)?|ForCausalLM|"
    r"ForConditionalGeneration|RotaryEmbedding)|"
    r"(?:SFT|DPO|GRPO|PPO|KTO|ORPO|Lora|BitsAndBytes|Generation|Llama|Qwen|Gemma|Mistral)\w*(?:Config|Attention|Model)|"
    r"(?:Dynamic|Hybrid|Static|EncoderDecoder)Cache|Accelerator(?:State)?|AdamW|FreeTypeFont|FigureCanvas\w+"
)
_CHANGED_KEYWORDS = (
    r"num_items_in_batch|cache_position|position_embeddings|padding_(?:mask|side)|logits_to_keep|use_auth_token|"
    r"evaluation_strategy|processing_class|weights_only|assign|use_reentrant|pretrained_cfg\w*|gpus|verbose"
)

# Where it was raised.
_DATA_CODE = r"dataset|collat|[/\\]data[/\\](?!dataloader|sampler|distributed)| in __getitem__"
_OPTION_CODE = (
    r"(?:arg(?:ument)?s|hparams|parser|config\w*|cfg|registry|factory|connector)(?:[/\\]\w+)?\.py|"
    r" in (?:__(?:post_)?init__|initialize|\w*(?:validat|sanity|_args|config)\w*|_?(?:build|create|setup|prepare)\w*)$"
)
_NO_NUMERICS = r"^(?!.*[/\\](?:torch\w*|numpy|scipy|sklearn|pandas|PIL|matplotlib)[/\\])"  # these check values
_LOADING_CODE = r" in \w*(?:load\w*(?:state_dict|checkpoint|ckpt|pretrained_weights)|resume)"


@dataclass(frozen=True)
class Rule:
    """A kind of exception, and the cause that it probably has. Its regular expressions ignore case."""

    cause: str | None
    message: str  # for "TypeName: message"
    frame: str = ""  # for the innermost frame, as "FILE in FUNCTION"; without a traceback that is empty
    source: str = ""  # for the last line of code that the traceback shows
    in_library: bool = False  # the innermost frame must not be the user's own

    def fits(self, message: str, frame: str, source: str) -> bool:
        parts = ((self.message, message), (self.frame, frame), (self.source, source))
        placed = not self.in_library or re.search(IN_LIBRARY, frame) is not None
        return placed and all(re.search(expression, text, re.IGNORECASE) for expression, text in parts)


# The first rule that fits wins, so what a message is about comes before how it complains, and that before its place.
RULES = {
    "a shape unpacked into too few or too many names": Rule(
        "shape-mismatch", r"values to unpack", source=r"= \S+\.(?:shape|size\(\))"
    ),
    "no records to unpack": Rule("empty-dataset", r"values to unpack \(expected \d+, got 0", _DATA_CODE),
    "a plain bug": Rule(None, _PLAIN_BUG),
    "a check of ZeRO-3": Rule("sharded-parameter", r"\bds_(?:status|numel|summary|active_sub_modules)"),
    "a library's class lacks an attribute": Rule(
        "version-conflict", rf"^AttributeError: (?:type object )?.(?-i:{_LIBRARY_CLASS}). (?:object )?has no attr"
    ),
    "a library's class takes other arguments": Rule(
        "version-conflict", rf"^TypeError: (?-i:{_LIBRARY_CLASS})\.\w+\(\) got an unexpected"
    ),
    "a keyword that came or went": Rule("version-conflict", rf"unexpected keyword argument .(?:{_CHANGED_KEYWORDS})\b"),
    "a model that is newer than the library": Rule(
        "version-conflict",
        r"^KeyError: .(?:llama|qwen|gemma|mistral|mixtral|phi)\w*.$|architectures .* not supported|"
        r"Can't get attribute \S+ on <module '(?!__)",
    ),
    "talk of versions": Rule(
        "version-conflict",
        r"\b(?:up|down)grade\b|(?:newer|older|latest|recent|minimum|higher|unsupported|incompatible) version|"
        rf"\bversions?\b.{{0,60}}(?:required|{_REFUSED}|{_DIFFERS}|too old)|(?:requires?|needs?) .{{0,40}}\bversion|"
        r"(?:has been|was|is) (?:removed|deprecated|renamed)|no longer (?:supported|available)|[<>]= ?v?\d+\.\d+\.\d",
    ),
    "talk of installing": Rule(
        "missing-package",
        rf"^(?:Import|ModuleNotFound)Error: (?!cannot import name)|\binstall(?:ed)?\b|{_NOT_FOUND} model .\w+_core_|"
        rf"\b(?:package|library|extension|apex|ffmpeg|peft backend)\b.{{0,40}}(?:required|{_ABSENT}|not available)|"
        r"(?:requires?|needs?) .{0,40}\b(?:package|library)\b|^LookupError: .*Resource \S+ not found|"
        r"^\w*(?:Distribution|Package|Dependency)NotFound",
    ),
    "a tracker's error": Rule("tracker-failed", r"^(?:wandb|mlflow|comet|neptune|clearml|swanlab)\w*:"),
    "a download that failed": Rule("download-failed", rf"(?:{_NOT}|unable to|fail\w*|error) (?:\w+ ){{0,5}}download"),
    "no GPU": Rule(
        "no-gpu-visible",
        rf"{_CHECK}(?:\bno (?:\w+ )?(?:gpus?|cuda)\b|\b(?:gpus?|cuda)(?: \w+)? (?:is |are )?(?:not available|required)|"
        r"cuda\.is_available)",
    ),
    "no samples": Rule(
        "empty-dataset",
        rf"{_CHECK}(?:\b(?:no|0|zero) (?:\w+ )?{_SAMPLES} (?:\w+ )?(?:found|left|available|loaded|in)\b|"
        rf"\b(?:found|has|contains) (?:no|0) (?:\w+ )?{_SAMPLES}\b|empty (?:data|train)|"
        rf"data\w* .{{0,40}}(?:is empty|length 0)|"
        r"len\(\S*(?:data|samples|images|imgs|files)\S*\) (?:> 0|!= 0|>= 1))",
    ),
    "a tokenizer lacks something": Rule(
        "tokenizer-setup",
        rf"{_CHECK}(?:\b(?:tokenizer|processor|chat.template|(?:pad|eos|bos|mask)(?:ding)?.token\w*)\b.{{0,60}}"
        rf"(?:{_ABSENT}|{_NOT} (?:set|defined|none)|must (?:be|have)|has no|is none)|"
        r"\b(?:no|set|define|missing) .{0,20}(?:chat.template|(?:pad|eos)(?:ding)?.token))",
    ),
    "labels beyond the classes": Rule(
        "label-out-of-range",
        rf"{_CHECK}\b(?:labels?|targets?|class ids?)\b.{{0,40}}(?:(?:in|out of) (?:the )?range|exceed)",
    ),
    "a reader of tables or chats": Rule(
        "dataset-format", r"^(?:pyarrowlib|pandaserrors|jinja2\w*(?:Undefined|Template)Error)"
    ),
    "records of another form": Rule(
        "dataset-format",
        rf"{_RECORDS}.{{0,80}}(?:{_ABSENT}|{_EXPECTED}|{_REFUSED})|"
        rf"(?:invalid|unknown|unsupported|missing|unexpected|{_NOT_FOUND}) .{{0,30}}{_RECORDS}|"
        rf"\b(?:dataset|examples?|samples?)\b.{{0,30}}(?:(?:must|should|{_NOT}) (?:have|contain|include)|formatted)|"
        r"specify (?:either|exactly one of) \w*input_ids",
    ),
    "a path that is not there": Rule(
        "missing-file",
        rf"^(?:NotA|IsA)DirectoryError|No such file or directory|{_CHECK}(?:{_PATH}.{{0,120}}(?:{_ABSENT}|"
        rf"not a (?:valid )?(?:file|dir|folder))|(?:{_NOT_FOUND}|{_NOT} open|\bno) (?:\S+ ){{0,3}}\S*{_PATH}|"
        r"\.(?:exists|is_?file|is_?dir)\(|\b(?:image|dataset|weights) not found|Error opening .*System error)",
    ),
    "a damaged checkpoint": Rule(
        "corrupt-checkpoint", r"\b(?:checkpoint|weights?)\b.{0,80}(?:corrupt|damaged|truncated)"
    ),
    "a file that cannot be decoded": Rule(
        "corrupt-sample",
        rf"(?:{_NOT}|unable to|failed to|error) (?:read|decod|load)\w* .{{0,200}}"
        r"\.(?:jpe?g|png|mp4|avi|wav|mp3|flac|nii)",
    ),
    "a checkpoint that differs": Rule(
        "checkpoint-mismatch", rf"{_CHECK}\b(?:checkpoint|state.dict|pretrained weights)\b.{{0,80}}{_DIFFERS}"
    ),
    "a length above a limit": Rule(
        "sequence-too-long", rf"{_CHECK}(?:length|seq_?len|tokens)\b.{{0,60}}(?:exceed|(?:longer|larger) than|too long)"
    ),
    "a device that cannot": Rule(
        "unsupported-on-device",
        rf"{_CHECK}(?:{_REFUSED}|only support|only available|requires?).{{0,50}}"
        r"\b(?:cpu|mps|npu|xpu|rocm|compute capability|sm_?\d+|ampere|hopper|(?:this|your|current) (?:gpu|device))\b",
    ),
    "a tensor elsewhere": Rule(
        "device-mismatch",
        rf"{_CHECK}(?:(?:expected|must|should).{{0,40}}\bon (?:\w+ )?(?:cuda|gpu|cpu|device)|is_cuda)",
    ),
    "another dtype": Rule(
        "dtype-mismatch",
        rf"{_CHECK}(?:{_EXPECTED}.{{0,60}}{_DTYPE}|{_DTYPE}.{{0,60}}{_EXPECTED}|convert\w* .*type (?:at::|numpy))",
    ),
    "another shape": Rule(
        "shape-mismatch",
        rf"{_CHECK}(?:{_EXPECTED}.{{0,60}}{_SHAPE}|{_SHAPE}.{{0,80}}(?:{_EXPECTED}|==)|\.size\(\S*\) ==|"
        rf"\bsizes?\b.{{0,60}}{_NOT} match|{_NOT} (?:be )?broadcast|"
        r"inconsistent numbers of|axes don't match)|^\w*EinopsError",
    ),
    "an index beyond an array": Rule(
        "index-out-of-range", r"^IndexError: .*\bind(?:ex|ices)\b.*out of bounds|index k out of range"
    ),
    "a launcher's variable": Rule("rendezvous-failed", r"\b(?-i:(?:LOCAL_)?RANK|WORLD_SIZE|MASTER_(?:ADDR|PORT))\b"),
    "a checkpoint lacks a key": Rule(
        "checkpoint-mismatch", r"^KeyError", source=r"(?:checkpoint|ckpt|state_dict)\w*\[(?![^=]*\] = )"
    ),
    "a configuration lacks a key": Rule(
        "invalid-configuration", r"^KeyError", source=r"(?:config|cfg|opt|hyp|environ)\w*\[(?![^=]*\] = )"
    ),
    "a record lacks a field": Rule("dataset-format", rf"^KeyError: .(?:{_FIELDS}).$", rf"^$|{IN_LIBRARY}"),
    "a name that is not among the choices": Rule(
        "invalid-configuration",
        r"\b(?:unknown|unrecognized|unsupported|invalid|undefined|non-existent) (?:\w+ )?(?:task|model|template|"
        r"dataset|arch\w*|loss|metric|method|mode|choice|key)\b|"
        r"(?:must|should|has to) be (?:one of|either|in \W)|choose from|"
        rf"(?:available|supported|valid) \w+ (?:are|is)|{_NOT_FOUND} requested|"
        r"^(?:Value|Assertion|NotImplemented)Error: (?:unknown|unrecognized|unsupported) |^ValueError: .*\W--[a-z]|"
        r"no such option|error locating target|Config \S+ not found|"
        rf"{_NOT} (?:in the \S+ registry|registered)|found in \S+ registry|"
        r"(?:template|model|dataset) \S+ does not exist",
    ),
    "a request to set something": Rule(
        "invalid-configuration",
        r"(?:please|must|need to|have to) (?:specify|provide|pass)|you (?:passed|specified|set|selected)|"
        r"(?:must|should) be (?:specified|provided)|mutually exclusive|init_process_group|dist\w*\.is_initialized",
    ),
    "a demand on an option": Rule(
        "invalid-configuration", rf"^(?!(?:Type|Attribute|Index)Error|KeyError: \S+$)(?=.*{_OPTION}).*{_DEMANDS}"
    ),
    "a demand on a named value": Rule("invalid-configuration", rf"^ValueError: (?=.*(?:`\w|[a-z]_[a-z])).*{_DEMANDS}"),
    "an assert on the options": Rule("invalid-configuration", r"^AssertionError: assert .*(?:args\.|cfg|config)"),
    "a parser's or validator's error": Rule(
        "invalid-configuration",
        r"^\w*(?:Config\w*|Validation|Argument|Usage|TomlDecode)(?:Error|Exception)|"
        r"^(?:yaml|omegaconf|hydraerrors(?!Instantiation))|configuration (?:check|error)",
    ),
    "a check while loading a checkpoint": Rule("checkpoint-mismatch", r"^(?:Key|Assertion)Error", _LOADING_CODE),
    "a key in the data's code": Rule("dataset-format", r"^KeyError: ['\"]", _DATA_CODE),
    "a library's check of data": Rule("dataset-format", r"^(?:Value|Assertion)Error: ", _DATA_CODE, in_library=True),
    "a library's check of its arguments": Rule(
        "invalid-configuration", r"^(?:Value|Assertion)Error|^NotImplementedError: ", _OPTION_CODE, in_library=True
    ),
    "a framework's refusal": Rule(
        "invalid-configuration", r"^(?:Value|NotImplemented)Error: ", _NO_NUMERICS, source=r"^raise ", in_library=True
    ),
}


def guess(error: str, frames: Sequence[tuple[str, str]] = (), source: str = "") -> str | None:
    """Return the probable cause of "TypeName: message". `frames` are the files and functions above it."""
    error = re.sub(r"^\W*(?:E )?|[ `*”]+$", "", " ".join(error[:_MAX_CHARACTERS].split()))
    error = re.sub(r"^[\w.]+", lambda name: name[0].replace(".", ""), error)  # the type's module joins its name
    if error.rstrip(":") == "AssertionError" and source.startswith("assert"):
        error = f"AssertionError: {source[:_MAX_CHARACTERS]}"  # a bare assert says only what it checked
    frame = innermost([f"{file} in {function}" for file, function in frames])
    return next((rule.cause for rule in RULES.values() if rule.fits(error, frame, source[:_MAX_CHARACTERS])), None)
