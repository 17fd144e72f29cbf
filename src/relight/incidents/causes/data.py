"""Causes in the dataset, its samples and the loader's workers."""

from relight.incidents.advice import Advice, Need
from relight.incidents.causes.schema import Cause, likely, sure

_IN_DATASET = "in __getitem__|_utils/fetch.py|DataLoader worker process|_map_single|_generate_tables|webdataset"
_FOR_WORKERS = "ForkingPickler|reduction.py|popen_spawn|popen_forkserver|multiprocess|dataloader.py|cloudpickle"
_IMREAD = "cv2.imread returns None for a file that is damaged or missing."
_MEDIA = "{image|video|audio|multimodal}"

ROWS = (
    Cause(
        name="corrupt-sample",
        title="a damaged sample",
        patterns=(
            sure(
                "image file is truncated",
                "cannot identify image file",
                "{broken|unrecognized} data stream {|contents} when reading image file",
                "{broken PNG file|Truncated File Read|DecompressionBombError|Decompressed Data Too Large}",
                "Unsupported image file. Only jpeg",
                "{Image is incomplete or truncated|Unsupported marker type 0x}",
                "Invalid data found when processing input",
                "{moov atom not found|cannot find video stream with wanted index}",
                "Error opening ...{Format not recognised|File contains data in an unknown format}",
                "{flac decoder lost sync|file does not start with RIFF id}",
                "{Out of bound read in decode_png|Expected a non empty file}",
                "{No data left in file|EOF: reading array header|EOF: reading magic string}",
                "Failed to read all data for array",
                "Failed to interpret file ...as a pickle",
                "mmap length is greater than file size",
                "Parquet {magic bytes not found in footer|file size is 0 bytes}",
                "{Couldn't deserialize thrift|Tried reading schema message, was null or length 0}",
                "Expected to be able to read # bytes for message body",
                raised=True,
            ),
            sure(
                "{PytorchStreamReader failed|invalid load key|Ran out of input|pickle data was truncated}",
                "{File is not a zip file|Bad CRC-32|unexpected end of data|Error -3 while decompressing}",
                "Compressed file ended before the end-of-stream marker",
                "{truncated file: eof|file signature not found}",
                near=_IN_DATASET,
            ),
            sure("EOFError", raised=True, near=_IN_DATASET, unless="recv|connection.py|from_parent"),
            sure("cannot reshape array of size", raised_in=r"numpy[/\\]lib[/\\]_?format"),
            likely(
                "{JSONDecodeError|UnicodeDecodeError: 'utf-8'|DECORDError|LibsndfileError|NoBackendError}",
                "Invalid frame index=# for streamIndex",
                "{Could not open input file|Failed to decode|Failed to open the input}",
                raised=True,
                near=_IN_DATASET,
            ),
            likely(
                "!{_src|ssize}.empty() in function",
                "{ssize.width|ssize.area()} > 0",
                "VScn::contains(scn)",
                note=_IMREAD,
            ),
            likely(
                "'NoneType' object has no attribute '{shape|astype}'",
                near=_IN_DATASET + "|imread|cvtColor",
                note=_IMREAD,
            ),
            likely("'NoneType' object is not subscriptable", near="imread(", note=_IMREAD),
            likely(
                "{file containing pickled data when allow_pickle=False|This file contains pickled (object) data}",
                note="NumPy says this of any file that does not start like an array.",
            ),
            likely("ArrowInvalid: JSON parse error", unless="changed from", note="A line of the file is not JSON."),
        ),
        advice=(
            Advice.when(
                Need.NO_RELIGHT,
                "Find the data file: catch the error where the dataset reads a sample, and print its index and path.",
            ),
            "Fetch damaged, truncated or empty files again, or take them out of the dataset; read all of it once, "
            "since there may be more.",
        ),
        follows=("storage-error",),
    ),
    Cause(
        name="empty-dataset",
        title="the dataset is empty",
        patterns=(
            sure(
                "num_samples should be a positive integer value, but got num_samples=0",
                "Found 0 {files|images} in subfolders of",
                "{Found no valid file for the classes|Couldn't find any class folder in}",
                "No {|valid} {images|labels} found in",
                "{dataset|dataloader|data loader|training set} is empty",
                "{EmptyDatasetError|doesn't contain any data files|corresponds to no data}",
                "Please pass `features` or at least one example when writing data",
                "Invalid key: # is out of bounds for size 0",
                "With n_samples=0, test_size=",
                "Cannot find {valid|sufficient} samples",
                "Dataloader` across ranks is zero",
                "No data found. Please verify arguments",
                raised=True,
            ),
            likely(
                "There seems {to be not|not to be} a single sample in your epoch_iterator",
                "No data found. Please verify arguments",
                in_warnings=True,
            ),
            likely(
                "need at least one array to {concatenate|stack}",
                "{No objects to concatenate|Cannot choose from an empty sequence|larger sample than population}",
                "{expected a non-empty list of Tensors|stack expects a non-empty TensorList}",
                "not enough values to unpack (expected #, got 0)",
                raised=True,
                unless="flatten_dense_tensors",
                note="A list had nothing in it. In training that is mostly a list of samples or of their results.",
            ),
            likely(
                "ZeroDivisionError",
                near="len(train_loader)|len(dataloader)|len(train_dataloader)|len(data_loader)|update_steps_per_epoch"
                "|len(loader)|len(val_loader)|len(dataset)|len(train_dataset)|self.total / self.count|/ len(iterable)",
                note="The loader has no batches.",
            ),
            likely(
                "StopIteration",
                raised=True,
                near="next(iter(|_next_index",
                note="An iterator over the data had nothing to give.",
            ),
            likely("{__len__() should return >= 0|no sample to consume|dataset has enough samples}", raised=True),
            likely("`Trainer.fit` stopped: No training batches"),
        ),
        advice=(
            "Print len(dataset). If it has no samples, check its path and file pattern, that the class names match the "
            "annotations, and what filters or a length limit removed.",
            "With drop_last=True, each rank needs at least one whole batch.",
        ),
    ),
    Cause(
        name="image-tokens-truncated",
        title="image tokens and image features differ in number",
        patterns=(
            sure(
                _MEDIA + " features and {image|video|audio|placeholder|} tokens do not match",
                "Mismatch in `*` token count between text and `input_ids`",
                "Number of images does not match number of special image tokens",
                "The number of image tokens is # while the number of image",
                "The number of {images|videos|audios} does not match the number of *{tokens|placeholders}",
                "Number of {image|video} {placeholders|tokens} ...{does not match|different from} *{number|num_images}",
                "Attempted to assign ...multimodal tokens to # placeholders",
            ),
            likely(
                "cannot be broadcast to indexing result",
                "Number of elements of source < number of ones in mask",
                "totalElements <= srcSize",
                near="video_embeds|video_mask|audio_features|image_embeds|image_features|vit_embeds|image_mask|get_rope_index",
            ),
            likely(
                "IndexError: index # is out of bounds for dimension 0 with size",
                near="grid_thw[index]|grid_thw[image_index]|grid_thw[video_index]|image_features[cur_image_idx]",
                overrules=True,
                note="The text has more placeholders than the sample has images.",
            ),
        ),
        advice=(
            "Most often the sample was truncated inside its image tokens: raise or unset max_length (cutoff_len), "
            "lower the resolution, or filter out such samples.",
            "Otherwise check that the text has one placeholder for each image, and that the processor is the model's.",
        ),
    ),
    Cause(
        name="sequence-too-long",
        title="a sequence is longer than the limit",
        patterns=(
            sure(
                "is longer than the {maximum model|model's context} length",
                "sequence_length=# is larger than {|self.}max_length",
                "Prompt length # is longer than #",
                "This model's maximum context length is # tokens",
                "Input length of input_ids is #, but `max_length` is set to",
                "max_token_len must be greater than the sequence length",
                "Cannot forward sequence of length #, block size is only",
                raised=True,
            ),
        ),
        advice=("Filter out or shorten the long samples, or raise the limit that the message names.",),
    ),
    Cause(
        name="dataset-format",
        title="the data is not in the form that the code expects",
        patterns=(
            sure(
                "default_collate: batch must contain tensors",
                advice="Return only tensors, numbers and strings from the dataset, never None, or pass a collate_fn.",
            ),
            sure(
                "No columns in the dataset match the model's forward method signature",
                "The model did not return a loss from the inputs",
                "The batch received was empty, your model won't be able to train on it",
                "You should supply an encoding or a list of encodings to this method that includes",
                advice="Give the trainer tokenized columns, with labels; remove_unused_columns=False keeps the others.",
            ),
            sure(
                "{DatasetGenerationCastError|All the data files must have the same columns}",
                "{Couldn't cast array of type|because column names don't match}",
                "JSON parse error: Column...changed from",
                "cannot mix {list and non-list|struct and non-struct}",
                "The features can't be aligned because the key",
                "Column # named * expected length # but got length",
                advice="Give every record the same fields with the same types, or pass features= to load_dataset.",
            ),
            sure(
                "Column * {not in the dataset|doesn't exist}",
                "Conversation roles must alternate",
                "query timestamps unexpectedly violate the tolerance",
                "All bounding boxes should have positive height and width",
                "Expected {x|y}_{min|max} for bbox ...to be in {|the} range",
                "{TextEncodeInput must be Union|text input must be of type|text input must of type}",
                raised=True,
            ),
            likely("DatasetGenerationError", note="The error above it in the log says what could not be read."),
            likely(
                "Unable to create tensor, you should probably activate",
                near="too many dimensions 'str'|Could not infer dtype of|invalid data type 'str'",
                overrules=True,
                advice="A column of text or of None has reached the collator: drop it, or turn it into numbers.",
            ),
            likely(
                "{Could not infer dtype of|too many dimensions 'str'|new(): invalid data type 'str'}",
                "can't convert np.ndarray of type numpy.{object|str}",
                "{Results do not correspond to current coco set|Could not find response key|Unknown split}",
                "{Invalid image type|Unable to infer channel dimension format|Could not make a flat list of images}",
                "{are in the [columns]|not found in axis|y contains previously unseen labels}",
                raised=True,
            ),
            likely(
                "{pic|img} should be PIL Image", advice="Look at the order of the transforms, and at what each takes."
            ),
        ),
        advice=("Print one sample as the collator gets it, and compare its fields with those that the code reads.",),
        follows=("corrupt-sample", "empty-dataset"),
    ),
    Cause(
        name="batch-of-one",
        title="batch norm got a single sample",
        patterns=(sure("Expected more than 1 value per channel when training"),),
        advice=("Give each device at least two samples in every batch (drop_last=True), or use GroupNorm.",),
    ),
    Cause(
        name="unpicklable-for-workers",
        title="an object cannot be pickled for a worker",
        patterns=(
            sure(
                "{Can't|Couldn't|cannot|could not} pickle",
                "Can't get {local object|attribute}",
                "objects {cannot be pickled|should only be shared between processes through inheritance}",
                "Pickling * is {not supported|explicitly not supported}",
                "no default __reduce__ due to non-trivial __cinit__",
                raised=True,
                near=_FOR_WORKERS,
                unless="torch.load|ultralytics",
            ),
            likely(
                "Can't {pickle|get} local object", "Can't pickle <function <lambda>", raised=True, unless="torch.save"
            ),
            likely("{cannot|can't} pickle '*' object", "objects cannot be pickled", "bad value(s) in fds_to_keep"),
        ),
        advice=(
            "Workers that are spawned get their objects by pickle: replace lambdas and local functions or classes with "
            "ones at the top level of a module, and open files and connections inside the worker.",
            "num_workers=0 needs no pickling.",
        ),
    ),
    Cause(
        name="missing-main-guard",
        title="a worker ran the script again",
        patterns=(sure("An attempt has been made to start a new process before the current process has finished"),),
        advice=("Put the script's work under `if __name__ == '__main__':`, since a spawned worker imports it.",),
    ),
)
