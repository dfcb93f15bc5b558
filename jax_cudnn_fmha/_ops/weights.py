"""The primitive for `return_weights`: the softmax weights of a selection's entries.

It follows the forward pass and takes only the logsumexp from it. So it serves every backend, and
where its result is not read it does not run.
"""

from typing import Any

import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from jax_cudnn_fmha._core.problem import Config, Normaliser, Operands, Weights
from jax_cudnn_fmha._core.token_lists import selection_of
from jax_cudnn_fmha._ops import on_device
from jax_cudnn_fmha._ops.manual_axes import vary_together
from jax_cudnn_fmha._ops.pass_primitive import PassPrimitive
from jax_cudnn_fmha._ops.sharding.layout import devices_along
from jax_cudnn_fmha._ops.sinks import with_sinks


def weigh(config: Config, operands: Operands, sinks: Array | None, normaliser: Normaliser) -> Array:
    """Float32 [..., T, G, count]. They are the softmax's own weights, before any dropout."""
    selection = selection_of(operands)._replace(lists=None)
    operands = with_sinks(operands._replace(selection=selection, dropout=None), sinks)
    config = config.replace(dropout_rate=0.0).for_forward()
    return _PRIMITIVE(config, *vary_together(operands, normaliser)).sums


def _result_types(_: Config, operands: Any) -> Weights:
    """Split like the query, with the groups in place of the heads if the devices divide them."""
    query, selection = operands.query, selection_of(operands)
    *by_token, by_head, _ = query.sharding.spec
    devices = devices_along(query.sharding.mesh.shape, by_head)
    by_group = None if selection.groups % devices else by_head
    sharding = query.sharding.update(spec=PartitionSpec(*by_token, by_group, None))
    shape, dtype = selection.indices.shape, np.dtype(np.float32)
    return Weights(query.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding))


_PRIMITIVE = PassPrimitive("fmha_weights", _result_types, on_device.weigh)
