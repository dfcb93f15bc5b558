"""Who runs on a workload. By default, only those that a floor or a table has a use for."""

from collections.abc import Sequence

from benchmarks.contenders import YARDSTICKS
from benchmarks.measuring import Program, Programs
from benchmarks.workloads import (
    EINSUMS,
    JAX_XLA,
    MASK_ARRAY,
    MASK_MOD,
    OURS,
    OURS_ON_CUDNN,
    PLAIN,
    RIVALS,
    Workload,
)

# Plain XLA writes out every score. With more, it takes long to compile and to run, or cannot fit.
_MOST_SCORES_FOR_XLA = 2**28


def _default_peers(w: Workload) -> list[str]:
    if w.model:
        # With more examples than a grid has rows, cuDNN fails and leaves the stream unusable.
        return [EINSUMS, *["jax-cudnn"] * (w.dtype != "float32" and w.batch < 2**16)]
    if w.choice:
        return [MASK_ARRAY if w.latent and not w.page_size else MASK_MOD]
    if w.documents and PLAIN in w.floors:
        return [OURS_ON_CUDNN]
    if w.fp8 or w.has_own_cache or w.latent or w.portable or MASK_MOD in w.floors:
        return []
    if w.left_padded:
        return [OURS_ON_CUDNN, "jax-cudnn"]
    if w.page_size and not w.lengths:
        return [OURS_ON_CUDNN] * (not w.tree and not w.chunk)
    if w.checkpointed or w.flag in ("accurate_grad", "return_max_logits"):
        return []
    if w.forward_mode or w.dtype == "float32":
        return [JAX_XLA]
    if w.score_mod or w.dropout:
        return [OURS_ON_CUDNN]
    if w.lengths:
        return [OURS_ON_CUDNN, "jax-cudnn", "fa3"]
    small = w.batch * w.heads * w.queries * w.kv_length <= _MOST_SCORES_FOR_XLA
    return [OURS_ON_CUDNN, *RIVALS, *[JAX_XLA] * small]


def contenders(workload: Workload, peers: Sequence[str] | None) -> list[str]:
    """Ours comes first, as the reference. A floor's peer runs unasked, unless it is a rival."""
    implied = [name for name in workload.floors if name in (*YARDSTICKS, JAX_XLA)]
    # Something must confirm its results.
    implied += [PLAIN] * workload.portable
    chosen = _default_peers(workload) if peers is None else peers
    return list(dict.fromkeys([OURS, *implied, *chosen]))


def without_twin(programs: Programs) -> Programs:
    """Where the default route is cuDNN, asking for cuDNN would time the same program twice."""
    ours = programs[OURS]
    if isinstance(ours, Program) and ours.result.implementation == "cudnn":
        return {name: program for name, program in programs.items() if name != OURS_ON_CUDNN}
    return programs
