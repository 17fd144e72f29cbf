"""The guarded ops. Every overload of an op is covered by its row; docs/limits.md lists what stays unguarded."""

import math
from dataclasses import dataclass

from relight.attribution import ranges
from relight.guard.ops import rules
from relight.guard.ops.rules import Rule, along_dim, elements, index, label, number, probability, rows


@dataclass(frozen=True)
class GuardedOp:
    """Some ops, separated by spaces, and the rules for their arguments.

    `only` lists the overloads that the row is for, where the others take no data that can be wrong.
    """

    ops: str
    rules: tuple[Rule, ...]
    only: str | None = None


_BAG_BACKWARD = index("indices", number("num_weights"))

# Autograd saves the index that the op was given, not the harmless one, so backward ops have rows too.
TABLE = (
    GuardedOp("embedding", (index("indices", rows("weight")),)),
    GuardedOp("embedding_dense_backward embedding_sparse_backward", (index("indices", number("num_weights")),)),
    GuardedOp("embedding_renorm_ embedding_renorm", (index("indices", rows("self"), negative=True),)),
    GuardedOp(
        "_embedding_bag _embedding_bag_forward_only _embedding_bag_per_sample_weights_backward",
        (index("indices", rows("weight")), rules.bag_offsets),
    ),
    GuardedOp("_embedding_bag_backward", (_BAG_BACKWARD, rules.bag_offsets)),
    GuardedOp("_embedding_bag_dense_backward", (_BAG_BACKWARD,)),
    GuardedOp(
        "index_select gather scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_ "
        "index_add index_add_ index_reduce index_reduce_ index_copy index_copy_",
        (index("index", along_dim),),
    ),
    GuardedOp("index_fill index_fill_", (index("index", along_dim, negative=True),)),
    GuardedOp("index index_put index_put_ _index_put_impl_", (rules.advanced_indices,)),
    GuardedOp("take put put_", (index("index", elements, negative=True),)),
    GuardedOp("masked_scatter masked_scatter_", (rules.mask_count("self", lambda call: call["source"].numel()),)),
    GuardedOp("masked_scatter_backward", (rules.mask_count("grad_output", lambda call: math.prod(call["sizes"])),)),
    GuardedOp("one_hot", (rules.classes,)),
    GuardedOp("max_unpool2d max_unpool3d", (index("indices", rules.output_plane),)),
    GuardedOp("repeat_interleave", (rules.repeats,)),
    GuardedOp("segment_reduce _segment_reduce_backward", (rules.segments,)),
    GuardedOp(
        "nll_loss_forward nll_loss_backward multi_margin_loss multi_margin_loss_backward", (label(rules.last_dim),)
    ),
    GuardedOp("nll_loss2d_forward nll_loss2d_backward", (label(rules.channels),)),
    GuardedOp("multilabel_margin_loss_forward multilabel_margin_loss_backward", (label(rules.last_dim, lowest=-1),)),
    GuardedOp("binary_cross_entropy", (probability("self"), probability("target", ranges.TARGET))),
    GuardedOp("bernoulli bernoulli_", (probability("p"),), only="Tensor Tensor_out"),
    GuardedOp("bernoulli", (probability("self"),), only="default out"),
    GuardedOp("poisson", (probability("self", ranges.RATE, highest=math.inf),)),
    GuardedOp("multinomial", (rules.distribution,)),
    GuardedOp("_assert_async", (rules.assertion,)),
)
