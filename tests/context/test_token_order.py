"""`token_order="balanced"`, held against the oracle in natural order."""

import jax
import numpy as np
import pytest

from benchmarks.ranks import on_emulated_ranks
from tests.context.test_context_parallel import (
    CASES,
    CAUSAL,
    DROPOUT,
    LENGTHS,
    PACKED,
    WINDOWS,
    training_step,
)
from tests.context.test_modifiers import SCHEDULES, mask_mod, on_devices
from tests.support import smooth
from tests.support.compare import check, draw, normal
from tests.support.jaxprs import equations
from tests.support.meshes import make_mesh
from tests.support.modifiers import LEARNED
from tests.support.smooth import check_derivative


def in_balanced_order(attention, ranks):
    """Wraps a function of whole arrays, so that it takes and gives them in natural order."""

    def order(array):
        chunks = np.split(np.arange(array.shape[1]), 2 * ranks)
        return np.concatenate([[*chunks[r], *chunks[2 * ranks - 1 - r]] for r in range(ranks)])

    def wrapped(*tokens, segment_ids=None, **options):
        *tokens, ids = jax.tree.map(lambda x: x[:, order(x)], (*tokens, segment_ids))
        results = attention(*tokens, segment_ids=ids, token_order="balanced", **options)
        return jax.tree.map(lambda x: x[:, np.argsort(order(x))], results)

    return wrapped


def check_on_devices(derivative, ranks, t=256, **options):
    options |= {"sinks": normal((4,), "f"), "return_residual": True, "implementation": "xla"}
    with jax.set_mesh(make_mesh("auto", context=ranks)):
        function = in_balanced_order(on_devices, ranks)
        check_derivative(derivative, *draw(t=t, d=8, dtype="f"), function=function, **options)


def test_a_causal_ring_on_eight_devices():
    check_on_devices(smooth.vjp, 8, **CAUSAL, **PACKED)


@pytest.mark.crossed
@pytest.mark.slow
@pytest.mark.parametrize("derivative", [smooth.vjp, smooth.jvp])
@pytest.mark.parametrize("name", SCHEDULES)
def test_modifiers_get_the_indices_of_the_natural_order(name, derivative):
    check_on_devices(derivative, 4, **SCHEDULES[name], **LEARNED["slopes"], mask_mod=mask_mod)


@pytest.mark.slow
def test_a_window_over_an_odd_number_of_devices():
    check_on_devices(smooth.vjp, 3, t=30, local_window_size=(7, 11))


ON_RANKS = {
    **{
        f"{strategy}, {name}": (CASES[name][0], CASES[name][1] | {"strategy": strategy})
        for strategy in ("ring", "all_gather")
        for name in ("full", "causal, lengths", "causal, dropout")
    },
    "ring, cross, lengths, dropout": ({"s": 4 * 26}, LENGTHS | DROPOUT),
    "all_gather, cross, lengths": ({"s": 4 * 26}, LENGTHS | {"strategy": "all_gather"}),
    "all_to_all": ({"k": 4}, CAUSAL | PACKED | DROPOUT | {"strategy": "all_to_all"}),
    **{f"window, {name}": WINDOWS[name] for name in ("one shard, packed", "dropout")},
}


@pytest.mark.long("*, causal, dropout")
@pytest.mark.slow
@pytest.mark.parametrize("name", ON_RANKS)
def test_four_ranks(name):
    sizes, options = ON_RANKS[name]
    attention = in_balanced_order(on_emulated_ranks(4), 4)
    tokens = draw(**{"t": 256, "k": 2, "d": 32} | sizes)
    check(*tokens, attention=attention, **options, return_residual=True, implementation="cudnn")


@pytest.mark.flash
@pytest.mark.emulated("ring", slow=True)
@pytest.mark.parametrize("strategy", ["ring", "all_gather", "all_to_all"])
def test_on_flash(strategy):
    options = CAUSAL | PACKED | {"strategy": strategy, "implementation": "flash"}
    check(*draw(t=256, k=2), attention=in_balanced_order(on_emulated_ranks(2), 2), **options)


def test_nothing_is_exchanged_for_balance():
    def routes(token_order):
        step, arrays = training_step(8, 256, **CAUSAL, token_order=token_order)
        return {
            x.params["perm"] for x in equations(step, *arrays) if x.primitive.name == "ppermute"
        }

    assert routes("balanced") == {tuple((i, (i + 1) % 8) for i in range(8))} < routes("natural")
