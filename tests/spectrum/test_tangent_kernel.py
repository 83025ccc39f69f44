import tracemalloc

import numpy as np
import oracles
import pytest
from oracles import assert_close

import stablegd as sg
from stablegd.base import arrays, memory
from stablegd.spectrum import tangent
from stablegd.spectrum.tangent import tangent_kernel


class Plain:
    """A model with its extras hidden."""

    def __init__(self, model):
        for name in dir(sg.Model):
            if not name.startswith("_"):
                setattr(self, name, getattr(model, name))


MODELS = [
    *(oracles.network(3, 7, activation, "both") for activation in oracles.ACTIVATIONS),
    oracles.network(3, 7),
    oracles.network(3, 7, outputs=2),
    oracles.network(3, 7, trained="both", outputs=3),
    sg.LinearModel(np.ones(3)),
    sg.LinearModel(np.ones((3, 2))),
]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("wrap", [lambda model: model, Plain])
def test_the_kernel_matches_autograd_in_any_blocks(model, wrap, monkeypatch):
    X, other, k = oracles.sample(9, 3)[0], oracles.sample(5, 3, seed=1)[0], model.n_outputs
    rows, columns = oracles.jacobian(model, X), oracles.jacobian(model, other)
    square, oblong = ((9, 9), (9, 5)) if k == 1 else ((9, k, 9, k), (9, k, 5, k))
    for side, elements in [(1024, 1 << 20), (4, 12)]:
        monkeypatch.setattr(tangent, "_BLOCK_SIDE", side)
        monkeypatch.setattr(arrays, "_CHUNK_ELEMENTS", elements)
        kernel = tangent_kernel(wrap(model), X)
        assert_close(kernel, (rows @ rows.T).reshape(square), 1e-13)
        assert np.array_equal(kernel.reshape(9 * k, -1), kernel.reshape(9 * k, -1).T)
        assert_close(tangent_kernel(wrap(model), X, other), (rows @ columns.T).reshape(oblong))


def test_the_jacobian_is_never_formed():
    net, X = sg.TwoLayerNet.random(200, width=1000), oracles.sample(100, 200)[0]
    tracemalloc.start()
    tangent_kernel(net, X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * len(X) * net.parameters.size / 10


def test_bad_input_is_refused(monkeypatch):
    model = sg.LinearModel.zeros(2)
    with pytest.raises(sg.InputError, match="Expected a model"):
        tangent_kernel(np.ones((3, 2)), np.ones((3, 2)))
    with pytest.raises(sg.InputError, match="other has shape"):
        tangent_kernel(model, np.ones((3, 2)), np.ones((3, 1)))
    with pytest.raises(sg.InputError, match="overflows"):
        tangent_kernel(model, np.full((3, 2), 1e200))
    monkeypatch.setattr(memory, "available_bytes", lambda: 1 << 20)
    with pytest.raises(sg.TooLargeError, match="fewer rows"):
        tangent_kernel(model, np.ones((3000, 2)))
