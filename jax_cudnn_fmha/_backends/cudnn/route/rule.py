"""One entry of the route: a condition, and what to do where it holds."""

import dataclasses
from collections.abc import Callable, Container, Sequence

from jax_cudnn_fmha._backends.cudnn.problem import Config, Operands
from jax_cudnn_fmha._backends.cudnn.route.call import Call
from jax_cudnn_fmha._backends.cudnn.route.conditions import ALL_GPUS
from jax_cudnn_fmha._core.problem import Adapter

ALL_VERSIONS = range(10**6)

MEASURED = "measured on an H100"
FRONTEND = "cudnn-frontend 1.35.1"
PRECAUTION = "precaution: only Hopper was shown to be right"


@dataclasses.dataclass(frozen=True)
class Rule:
    symptom: str
    condition: Callable[[Call], bool]
    remedy: Adapter | None
    source: str
    gpus: Container[int] = ALL_GPUS
    versions: Container[int] = ALL_VERSIONS
    # Names what in a call makes the rule apply, for the report.
    causes: Callable[[Config, Operands], Sequence[str]] | None = None
    # Whether the rule applies under split-KV too. The extension hands cuDNN the splits in a form
    # that most rules do not concern.
    reaches_split_kv: bool = False

    def report(self, call: Call) -> str:
        if self.causes and (causes := self.causes(call.config, call.operands)):
            return f"{self.symptom}; computed ahead for {' and '.join(causes)}"
        return self.symptom

    def affects(self, call: Call) -> bool:
        sm, version, _ = call.target
        # No rule concerns our own kernel for a bias gradient.
        if call.config.bias_parts or (call.config.split_kv and not self.reaches_split_kv):
            return False
        return sm in self.gpus and version in self.versions and self.condition(call)


@dataclasses.dataclass(frozen=True)
class Limit(Rule):
    """What cuDNN cannot do. There is no remedy, so the call goes to another backend."""

    remedy: None = dataclasses.field(default=None, init=False)


class Lowering(Rule):
    """A feature or shape that cuDNN lacks. The remedy expresses it in those that cuDNN has."""


class Workaround(Rule):
    """Where cuDNN accepts a graph and then miscomputes or crashes.

    docs/cudnn.md also lists the reported faults that no route can reach.
    """


class Speedup(Rule):
    """Where cuDNN is right but slow."""
