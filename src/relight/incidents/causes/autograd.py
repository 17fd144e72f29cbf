"""Causes in the backward pass and in mixed precision."""

from relight.incidents.causes.schema import Cause, likely, sure

ROWS = (
    Cause(
        name="in-place-autograd",
        title="a tensor that backward needs was changed in place",
        patterns=(
            sure(
                "needed for gradient computation has been modified by an inplace operation",
                "is a view and {is being|its base or another view of its base has been} modified inplace",
                "A view was created in no_grad mode and ...modified inplace",
            ),
            sure(
                "leaf Variable that requires grad {is being|has been} used in an in-place operation",
                "leaf variable has been moved into the graph interior",
                advice="To change a parameter itself, do so under torch.no_grad().",
            ),
            likely(
                "Inplace update to inference tensor outside InferenceMode",
                "more than one element of the written-to tensor refers to a single memory location",
                "some elements of the input tensor and the written-to tensor refer to a single memory location",
            ),
        ),
        advice=(
            "Make the write out of place (x = x + y, inplace=False), or clone() the tensor before writing to it.",
            "torch.autograd.set_detect_anomaly(True) shows the op that saved the tensor; the write comes after it.",
            "optimizer.step() writes in place too: call it only after every backward pass through those weights.",
        ),
    ),
    Cause(
        name="backward-twice",
        title="a second backward pass through one graph",
        patterns=(
            sure(
                "Trying to backward through the graph a second time",
                "Trying to backward an extra time",
                "Gradient computed twice for this partition",
            ),
        ),
        advice=(
            "detach() whatever is carried over from the step before, such as a hidden state, a cache or a running sum.",
            "For two losses of one forward pass, add them and call backward() once, or pass retain_graph=True to the "
            "first call.",
        ),
    ),
    Cause(
        name="loss-without-gradient",
        title="the loss has no gradient",
        patterns=(
            sure(
                "element # of {tensors|variables} does not require grad",
                "none of output has requires_grad=True",
                "One of the differentiated Tensors {does not require grad|appears to not have been used}",
                "The differentiated Tensor at index # appears to not have been used",
            ),
            likely(
                "No inf checks were recorded {for this optimizer|prior to update}",
                "optimizer got an empty parameter list",
                note="The optimizer has no parameter that got a gradient.",
            ),
            likely(
                "is not needed when a module doesn't have any parameter that requires a gradient",
                "'{float|int}' object has no attribute 'backward'",
                "a Tensor that does not require gradients",
                "cannot register a hook on a tensor that doesn't require gradient",
                "Inference tensors cannot be saved for backward",
            ),
            likely("IndexError: list index out of range", near="param_groups[0]['params'][0]"),
            likely("expected a non-empty list of Tensors", near="flatten_dense_tensors"),
            likely("max() {arg is an empty sequence|iterable argument is empty}", near="fp16_partitioned_groups"),
        ),
        advice=(
            "Check that some parameter has requires_grad=True (all may be frozen, or an adapter loaded for inference), "
            "and that no detach(), .item(), argmax or no_grad() lies between it and the loss.",
            "With gradient checkpointing and frozen embeddings, pass use_reentrant=False, or call "
            "model.enable_input_require_grads().",
        ),
    ),
    Cause(
        name="recompute-mismatch",
        title="gradient checkpointing recomputed something else",
        patterns=(
            sure(
                "Recomputed values for the following tensors have different metadata",
                "A different number of tensors was saved during the original forward",
                "trying to save more tensors during recomputation",
                "encountered during backward{,|} but not found in storage",
                "Tensor cached during selective activation checkpoint has been mutated",
                "Unpack is being triggered for a tensor that was already unpacked once",
            ),
            sure(
                "recomputed metadata: 'shape': torch.Size([0])",
                advice="A recomputed shape of [0] is a weight that ZeRO-3 or FSDP has released: set use_reentrant=True "
                "in gradient_checkpointing_kwargs.",
            ),
        ),
        advice=(
            "A checkpointed block must do the same when it is recomputed: turn off its cache (use_cache=False), and "
            "look for branches, dtypes or state that change between the two passes.",
            "Gradient checkpointing with use_reentrant=True makes no such check; debug=True lists the ops of both.",
        ),
    ),
    Cause(
        name="fp16-weights-with-scaler",
        title="16-bit weights under a gradient scaler",
        patterns=(
            sure("Attempting to unscale FP16 gradients"),
            sure(
                "_amp_foreach_non_finite_check_and_unscale_{cuda|cpu|}' not implemented for 'BFloat16'",
                advice="bfloat16 weights need no scaler: choose bf16 in place of fp16, or drop the GradScaler.",
            ),
        ),
        advice=(
            "Keep the trained parameters in float32, and let autocast do the float16: load the model without "
            "dtype=float16 or .half(), or cast only those that require gradients (LoRA's) with .float().",
            "Or train in bfloat16 without a scaler, if the GPU has it.",
        ),
    ),
)
