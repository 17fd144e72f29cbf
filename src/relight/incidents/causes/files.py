"""Causes in reaching files, on a disk or over the network."""

from relight.incidents.causes.schema import SHELL, Cause, likely, sure, weak

_DOWNLOADING = (
    "huggingface|hf_hub|hf-mirror|hf.co|torch/hub|download|modelscope|from_pretrained|load_dataset|cached_path|tiktoken"
)
_NETWORK_ERRORS = (
    "Max retries exceeded with url",
    "{urlopen error|Read timed out|The read operation timed out|CERTIFICATE_VERIFY_FAILED}",
    "{Temporary failure in name resolution|Could not resolve host|getaddrinfo failed}",
    "{IncompleteRead|ChunkedEncodingError|ContentTooShortError|RemoteDisconnected|FSTimeoutError}",
    "{httpx|httpx2|httpcore|httpcore2|requests.exceptions}.{Connect|Read|RemoteProtocol|Proxy|SSLError}",
    "HTTP Error {403|404|429|500|502|503|504}",
    "# {Client|Server} Error: ...for url",
)
_NO_DOWNLOAD = "localhost|127.0.0.1|host=0.0.0.0|http://0.0.0.0|wandb|c10d::|[c10d] The|ssh: Could not"

ROWS = (
    Cause(
        name="too-many-open-files",
        title="too many open files",
        patterns=(sure("Too many open files", "received 0 items of ancdata"),),
        advice=(
            "Raise the limit before starting: `ulimit -n 65535`, or docker run --ulimit nofile=65535.",
            "Each tensor from a DataLoader worker holds a descriptor: clone() those that you keep, use fewer workers, "
            "or call torch.multiprocessing.set_sharing_strategy('file_system').",
        ),
        retryable=True,
    ),
    Cause(
        name="download-failed",
        title="a download failed",
        patterns=(
            sure(
                "{GatedRepoError|trying to access a gated repo|Cannot access gated repo|is a gated repository}",
                "{is a gated dataset on the Hub|LocalTokenNotFoundError|Invalid user token}",
                raised=True,
                advice="Accept the terms on the repository's page, and set HF_TOKEN to a token of that account.",
            ),
            sure(
                "{RepositoryNotFoundError|RevisionNotFoundError|DatasetNotFoundError}:",
                "is not a local folder and is not a valid model identifier",
                raised=True,
                advice="Check the name and revision. A private repository needs HF_TOKEN, and a local path must exist.",
            ),
            sure(
                "Too Many Requests",
                raised=True,
                near=_DOWNLOADING,
                advice="The hub limits requests: set HF_TOKEN, and let one rank download while the others wait.",
            ),
            sure(
                "{HfHubHTTPError|LocalEntryNotFoundError|OfflineModeIsEnabled|XetDownloadError|EgressLimitError}:",
                "We couldn't connect to ...to load {this|the} {file|model}",
                "Couldn't reach ...{on the Hub|ConnectionError|error #}",
                "Couldn't reach the Hugging Face Hub",
                "cannot find the {requested files in the|appropriate snapshot folder}",
                "There was a specific connection error when trying to load",
                "Consistency check failed: file should be of size",
                "{CAS service error|CAS Client Error|An error occurred while downloading using `hf_transfer`}",
                "{NonMatchingChecksumError|Download failure for}",
                raised=True,
            ),
            sure(*_NETWORK_ERRORS, raised=True, near=_DOWNLOADING, unless=_NO_DOWNLOAD + "|Entry Not Found"),
            likely(*_NETWORK_ERRORS, raised=True, unless=_NO_DOWNLOAD, note="A network request failed."),
            likely(
                "{ConnectionResetError|ConnectionRefusedError|TimeoutError|ConnectionError|socket.timeout}:",
                near="file_download.py|download_url|urlretrieve|urlopen|snapshot_download|hf_hub_download",
                unless=_NO_DOWNLOAD,
            ),
            likely(
                "{EndpointConnectionError|ReadTimeoutError: Read timeout on endpoint|NoCredentialsError}",
                "An error occurred (*) when calling the {GetObject|HeadObject|ListObjects} operation",
                raised=True,
                advice="Check this node's credentials for the bucket, and its endpoint.",
            ),
            likely(
                "{NonMatchingSplitsSizesError|FileURLRetrievalError|checksum does not|Token is required}",
                raised=True,
            ),
            weak(
                "fatal: unable to access 'http",
                "{curl: (#)|wget: unable to resolve host}",
                line=r"fatal: |curl: \(|wget: ",
            ),
            likely(
                "Can't load {tokenizer|the model|the configuration|image processor|feature extractor} {for|of}",
                line=r"Error: Can.t load [\w ]+ .(?:openai|google|facebook|microsoft|stabilityai|Qwen|"
                r"meta-llama)/[\w.-]+\W\W",
                note="That name is a repository on the hub, and its files could not be fetched.",
            ),
            likely("{Couldn't find file at http|doesn't exist on the Hub}"),
        ),
        advice=(
            "Check the network and proxy of this node, and retry.",
            "Download once beforehand (`hf download REPO`), and train from that cache with HF_HUB_OFFLINE=1.",
        ),
        retryable=True,
    ),
    Cause(
        name="storage-error",
        title="the file system failed",
        patterns=(
            sure(
                "{[Errno 116] Stale file handle|Stale file handle (os error|shared object: Stale file handle}",
                "[Errno 108] Cannot send after transport endpoint shutdown",
            ),
            likely(
                "{[Errno 5] Input/output error|[Errno 107] Transport endpoint is not connected|Remote I/O error}",
                "Input/output error (os error 5)",
                note="A disk or a network mount says this when it fails. So does printing to a terminal that is gone.",
            ),
            likely(
                "{No locks available|unable to lock file|FileSystem does not appear to support flock}",
                "OSError: [Errno {95|38}]",
                raised=True,
                note="The file system lacks locks or links, as some network and cloud mounts do.",
            ),
        ),
        advice=("Check that mount on that node (`dmesg -T`), and train from a copy of the data on a local disk.",),
        follows=("shared-compile-cache",),
        retryable=True,
    ),
    Cause(
        name="permission-denied",
        title="no permission for a file",
        patterns=(
            likely(
                "PermissionError: [{Errno 1|WinError 5|WinError 32}]",
                "A required privilege is not held by the client",
                "{PermissionError at|attempt to write a readonly database|no locator available for file}",
                "OSError: [Errno 30] Read-only file system",
                "Permission denied (os error 13)",
            ),
            weak("Permission denied", line=rf"(?:{SHELL}|mkdir: )\S.*: Permission denied$"),
        ),
        advice=(
            "Check who owns that path, and whether another program holds it. If it is a cache, point HF_HOME, "
            "TRITON_CACHE_DIR or XDG_CACHE_HOME at a folder of your own.",
        ),
    ),
    Cause(
        name="missing-file",
        title="a file is missing",
        patterns=(
            likely(
                "Repo id must {be in the form|use alphanumeric chars}",
                "Incorrect path_or_model_id",
                note="A path that does not exist is taken for the name of a repository on the hub.",
            ),
            likely(
                "does not appear to have a file named",
                "Error no file named ...found in directory",
                "Can't find 'adapter_config.json' at",
                "Can't load {tokenizer|the model|the configuration|image processor|feature extractor} {for|of}",
                "Should have a `model_type` key in its config.json",
                raised=True,
                advice="Name the folder that holds the model's files. A LoRA checkpoint has only the adapter's.",
            ),
            likely("FileNotFoundError:", "No valid checkpoint found in output directory", "python*: can't open file"),
            likely("TypeError: not a string", near="LoadFromFile", note="The folder has no tokenizer.model."),
            likely("RuntimeError: File ...cannot be opened", note="Its folder is absent, read-only or full."),
            likely("OSError: cannot open resource", note="Pillow did not find a font."),
            weak(
                "{No such file or directory|can't cd to|cannot open}", line=rf"{SHELL}(?:cd: )?(?:\S+: No such|can\S+ )"
            ),
        ),
        advice=("Check the path from the job's working directory, on every node and inside the container.",),
        follows=(
            "download-failed",
            "corrupt-checkpoint",
            "checkpoint-mismatch",
            "shared-compile-cache",
            "build-tools-missing",
            "library-mismatch",
            "empty-dataset",
        ),
    ),
    Cause(
        name="text-encoding",
        title="text in another encoding",
        patterns=(
            sure("Unicode{De|En}codeError: '{charmap|gbk|ascii|cp#}' codec can't"),
            weak(
                "{command not found|bad interpreter|No such file or directory}",
                line=r"\\r'\W+(?:command not|No such)|\^M: bad interpreter",
                advice="The script has Windows line endings: convert it with dos2unix.",
            ),
        ),
        advice=("Set PYTHONUTF8=1, or pass encoding='utf-8' to open().",),
    ),
)
