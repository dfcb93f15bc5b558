"""The cases for several devices. Each is an ordinary causal call in disguise."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha._verify import checks
from jax_cudnn_fmha._verify.cases import Case, tokens


def _by_examples(mesh: Mesh) -> Callable[..., Any]:
    def attention(*primals: Any) -> Any:
        layout = NamedSharding(mesh, PartitionSpec("devices"))
        primals = jax.lax.with_sharding_constraint(primals, layout)
        return fmha.dot_product_attention(*primals, is_causal=True)

    return attention


def _by_tokens(mesh: Mesh) -> Callable[..., Any]:
    attention = functools.partial(
        fmha.context_parallel_attention, axis_name="devices", is_causal=True
    )
    spec = PartitionSpec(None, "devices")
    return jax.shard_map(attention, mesh=mesh, in_specs=spec, out_specs=spec)


STEPS = {"sharded": _by_examples, "context parallel": _by_tokens}


def plain_case(devices: Sequence[jax.Device]) -> Case:
    primals = tokens(128 * len(devices), 128 * len(devices), b=len(devices))
    return Case("causal", fmha.dot_product_attention, primals, {"is_causal": True})


def error_of(name: str, devices: Sequence[jax.Device]) -> float:
    case, attention = plain_case(devices), STEPS[name](Mesh(np.array(devices), ("devices",)))
    actual = checks.results_of(attention, case.primals, case.last_pass)
    return checks.distance(actual, checks.reference(case))
