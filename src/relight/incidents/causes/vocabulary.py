"""Regular expressions for how error messages complain, what they are about, and where they are raised."""

# Python, NumPy and CUDA say these of a bug in any code, so their words imply nothing.
PLAIN_BUG = (
    r"^(?:Name|UnboundLocal|Recursion|Indentation)Error|NoneType|values to unpack|unsupported operand|"
    r"object (?:is not|does not support|cannot be interpreted)|not supported between|indices must be|truth value of|"
    r"\w\(\):? (?:takes|missing|argument|received|got multiple)|invalid literal|is not in list|invalid syntax|"
    r"partially initialized|relative import|INTERNAL ASSERT|(?:CUDA|HIP) error(?!.*captur)|Triton Error|derivative for|"
    r"abstract class|cannot assign|format code|iteration over|leaf variables|"
    r"dictionary update|reduction dim|cuDNN error|contiguous|negative strides|daemonic processes|"
    r"Boolean value of Tensor"
)

# How a message complains.
CHECK = r"^(?!KeyError|AttributeError|IndexError)\w+: .*"  # code raised it on purpose
ON_PURPOSE = r"^(?:(?:Runtime|Value|Assertion|NotImplemented)?Error|Exception): "
NOT = r"(?:\bnot|n't|\bcannot|\bnever)"
ABSENT = rf"(?:{NOT} (?:be |been )?(?:exists?|found|present|contain|have|include)|missing)"
NOT_FOUND = rf"(?:{NOT}|unable to|failed to) (?:find|locate)"
REFUSED = rf"(?:{NOT} (?:\w+ )?(?:support|implement|compatible|allowed|available|work)|unsupported|incompatible)"
DIFFERS = rf"(?:mismatch|(?:{NOT}|must|should) (?:match|equal)|inconsistent|incompatible|differ|the same)"
EXPECTED = rf"(?:{DIFFERS}|expect|(?:must|should|has to) (?:be|have)|invalid|wrong|correct)"
DEMANDS = (
    rf"(?:{REFUSED}|{ABSENT}|{DIFFERS}|{NOT} (?:be|use|set|init|valid|a valid|recogni)|"
    r"\b(?:must|should|require[sd]?|needs?|has to|please|cannot|can't|invalid|unknown|unrecognized|only|both)\b)"
)

# What it is about.
PATH = (
    r"(?:\b(?:files?|path|dir|directory|folder|root|checkpoint)\b|_(?:path|dir|file|root)\b|[/\\][\w.-]+[/\\]|"
    r"\w\.(?:jsonl?|ya?ml|txt|csv|pth?|ckpt|bin|safetensors|np[yz]|pkl|jpe?g|png|wav)\b)"
)
MEDIA = r"(?:jpe?g|png|tiff?|mp4|avi|wav|mp3|flac|nii|npy|npz|h5)"
SAMPLES = r"(?:data|datasets?|samples?|images?|examples|videos|labels|batches|cases|items)"
RECORDS = (
    r"\b(?:columns?|annotations?|roles?|conversations?|sampl(?:e|ing).rate|(?:data|dataset|label|messages?) format)\b"
)
FIELDS = (
    r"text|prompt|completion|messages|conversations?|instruction|input|output|response|question|answer|chosen|rejected|"
    r"role|content|from|input_ids|attention_mask|pixel_values|labels?|images?|caption|annotations|categories|info|"
    r"system|user|assistant|human|gpt|solution|problem|audio|video|sentence|category_id|bbox|segmentation|keypoints|"
    r"gt_\w+"
)
SHAPE = r"\b(?:shapes?|n?dim(?:ension\w*|s)?|channels|\d-?D)\b"
DTYPE = r"(?:\bdtypes?\b|\bb?float\d\d\b|scalar.?type|floating.point)"
OPTION = (
    r"(?:(?<![\w-])--[a-z]|\w=(?-i:True|False|None)|\b(?:arguments?|options?|flags?|config\w*|settings?|strategy|"
    r"environment variable|optimizer|scheduler|precision|backend|parallel\w*|(?-i:ZeRO)|fsdp\w*|deepspeed|q?lora|peft|"
    r"quantiz\w+|offload\w*|packing|(?:gradient|activation).(?:checkpointing|accumulation)|batch.size|callback)\b|"
    r"\b\w+ type '|"
    r"\b(?:use|enable|num|max|min|n)_[a-z]|[a-z]_(?:size|steps|type|mode|strategy|config|name|ratio|rank|map|args)\b)"
)
LIBRARY_CLASS = (
    r"(?:\w*(?:SFT|PO|KTO|Seq2Seq|LLaVA)\w*)?Trainer|\w*(?:TrainingArguments|Tokenizer(?:Fast)?|ForCausalLM|"
    r"ForConditionalGeneration|RotaryEmbedding)|"
    r"(?:SFT|DPO|GRPO|PPO|KTO|ORPO|Lora|BitsAndBytes|Generation|Llama|Qwen|Gemma|Mistral)\w*(?:Config|Attention|Model)|"
    r"(?:CLIP|Siglip|Bert|T5|Whisper|Phi|UNet2D|Flux)\w*(?:Transformer|Attention|Embeddings|Model|Config)|\w+Pipeline|"
    r"ModelCheckpoint|EarlyStopping|OneHotEncoder|TSNE|Accuracy|F1Score|DDP(?:Plugin|Strategy)|DeepSpeed(?!Engine)\w+|"
    r"(?:Dynamic|Hybrid|Static|EncoderDecoder)Cache|Accelerator(?:State)?|AdamW|FreeTypeFont|FigureCanvas\w+|"
    r"DataFrame|ImageDraw|Column|(?:Async)?LLM(?:Engine)?|EngineArgs"
)
CHANGED_KEYWORDS = (
    r"num_items_in_batch|cache_position|position_embeddings|padding_(?:mask|side)|logits_to_keep|use_auth_token|"
    r"evaluation_strategy|processing_class|weights_only|assign|use_reentrant|pretrained_cfg\w*|default_cfg|"
    r"gpus|verbose"
)
MODULES = r"F|nn|pl|torch\w*|transforms|np|pd|librosa|timm|transformers|datasets|sklearn|scipy|skimage|yaml|cv2|A|optim"
OWN_MODULES = r"(?:_*(?:model|util|data|config|option|loss|net|train|main)\w*|src|core|tools|common|modules|ops)\b"
KERNEL = r"\b(?:_C|_ext|_backend|MSDA|\w+_cuda|flash_attn\w*|causal_conv1d\w*|selective_scan\w*|xformers|xops|amp_C)"

# Where it was raised.
READING_CODE = r"chat_template|<template>|data_?utils|data_loader| in _?(?:load|read|get|prepare)_\w*(?:data|label|ann)"
DATA_CODE = r"dataset|collat|[/\\]data[/\\](?!dataloader|sampler|distributed)| in __getitem__"
SAMPLE_CODE = (  # it works on one sample or batch, so what it refuses is the data
    r" in (?:__getitem__|_map_single|apply_function\w*|\w*collate\w*|torch_call|preprocess\w*|tokenize\w*)$|"
    r"collator|_utils[/\\]fetch|pycocotools|albumentations|image_(?:processing|transforms|utils)|processing_\w+\.py"
)
PATCHED_CODE = r"transformers_modules|unsloth_compiled_cache|unsloth(?:_zoo)?[/\\]|monkey_?patch"
SAVING_CODE = r" in _?save\w*$|safetensors[/\\]torch\.py in _flatten| in to_json_\w+$"
OPTION_CODE = (
    r"(?:arg(?:ument)?s|hparams|parser|config\w*|cfg|registry|factory|connector)(?:[/\\]\w+)?\.py|"
    r" in (?:__(?:post_)?init__|initialize|\w*(?:validat|sanity|_args|config)\w*|_?(?:build|create|setup|prepare)\w*)$"
)
NO_NUMERICS = r"^(?!.*[/\\](?:torch\w*|numpy|scipy|sklearn|pandas|PIL|matplotlib)[/\\])"  # these check values
SHARDING_CODE = (
    r"torch[/\\]distributed[/\\](?:fsdp|_?tensor)[/\\](?!_init_utils)|zero[/\\](?:partition|parameter_offload)"
)
DECODERS = r"PIL|av|decord|torchcodec|soundfile|audioread|imageio|tifffile|nibabel|pydicom|SimpleITK"
COMPILER_CODE = (
    r"[/\\](?:triton[/\\](?:compiler|backends|language)|_inductor|_dynamo|_aot_autograd|torchinductor_\w+|fx|"
    r"op_builder|cpp_extension)\b"
)
LOADING_CODE = r" in \w*(?:load\w*(?:state|checkpoint|ckpt|weight|optimizer)|resume|weight_loader)"
