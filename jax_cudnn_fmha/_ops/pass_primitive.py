"""The rules that the three passes, the weights and the examination of a mask share."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from jax_cudnn_fmha._core.problem import Config, Operands, PassName
from jax_cudnn_fmha._ops.batching import with_mapped_axis, with_mapped_captures
from jax_cudnn_fmha._ops.defining import Rule, define, zero_tangents
from jax_cudnn_fmha._ops.sharding import lowering
from jax_cudnn_fmha._runtime import gpus


@dataclasses.dataclass(eq=False)
class PassPrimitive:
    """A primitive on groups of arrays, which each device runs on its own part.

    `result_types(config, first group)` gives the results' types, and `run(platform, config,
    *groups)` one device's results. Both also take the static `options`, by name. `check` takes the
    groups' types like `run`, ahead of the lowering, and may refuse the call.
    """

    name: str
    result_types: Rule
    run: Rule
    # None for results that have no derivative.
    jvp: Rule | None = None
    check: Rule | None = None
    options: Sequence[str] = ()
    pass_name: PassName = "forward"

    def __post_init__(self) -> None:
        rules = self.jvp or self._constant_jvp, self._abstract_eval, self._batch, self._lower
        self.primitive = define(self.name, ("config", "tree", *self.options), *rules)

    def __call__(self, config: Config, *groups: Any, **options: Any) -> Any:
        arrays, tree = jax.tree.flatten(groups)
        results = self.primitive.bind(*arrays, config=config, tree=tree, **options)
        types = self.result_types(config, jax.tree.map(jax.typeof, groups[0]), **options)
        return jax.tree.unflatten(jax.tree.structure(types), results)

    def _constant_jvp(self, primals: Sequence[Array], _: Any, **params: Any) -> tuple[Any, Any]:
        results = self.primitive.bind(*primals, **params)
        return results, zero_tangents(results)

    def _abstract_eval(self, *avals: Any, config: Config, tree: Any, **options: Any) -> list[Any]:
        return jax.tree.leaves(self.result_types(config, tree.unflatten(avals)[0], **options))

    def _batch(
        self, arrays: Sequence[Array], mapped_axes: Any, config: Config, tree: Any, **options: Any
    ) -> tuple[Sequence[Array], list[int]]:
        groups, axes = tree.unflatten(arrays), tree.unflatten(mapped_axes)
        result = self(config, *with_mapped_axis(config, groups, axes), **options)
        results = jax.tree.leaves(with_mapped_captures(result, groups[0], axes[0]))
        return results, [0] * len(results)

    def _lower(
        self, platform: str, context: Any, *values: Any, config: Config, tree: Any, **options: Any
    ) -> Any:
        groups, target = tree.unflatten(context.avals_in), gpus.target_of(platform, context)
        first, token = groups[0], None
        if isinstance(first, Operands) and first.dropout_seed is not None:
            token = config.for_forward(), first.query.shape, first.key.shape
        call = lowering.Pass(
            self.pass_name,
            config,
            functools.partial(self.run, platform, **options),
            groups,
            self.result_types(config, first, **options),
            platform,
            target,
            f"{self.name} {config} {options} {tree}",
            token,
        )
        with gpus.standing_in(target):
            if self.check:
                self.check(platform, config, *groups)
            return lowering.lower(context, call, functools.partial(self, **options), values)
