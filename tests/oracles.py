"""Independent truths for the tests: the definitions, differentiated by PyTorch in float64.

Nothing here calls the library's arithmetic. A model is read only for its weights and settings.
"""

from dataclasses import dataclass

import numpy as np
import torch

import stablegd as sg

torch.set_num_threads(1)


def _softplus(z):
    # Written through the sigmoid's logarithm, which autograd differentiates without overflow.
    return -torch.nn.functional.logsigmoid(-z)


ACTIVATIONS = {
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "erf": torch.erf,
    "softplus": _softplus,
    "gelu": lambda z: z * (1 + torch.erf(z / 2**0.5)) / 2,
}

# The robust losses take a scale other than 1, so that a misplaced power of it shows.
SCALE = 0.7
LOSSES = {
    "squared": lambda f, y: (f - y) ** 2 / 2,
    "logistic": lambda f, y: _softplus(-y * f),
    "pseudo_huber": lambda f, y: SCALE**2 * (torch.sqrt(1 + ((f - y) / SCALE) ** 2) - 1),
    "log_cosh": lambda f, y: SCALE**2 * torch.log(torch.cosh((f - y) / SCALE)),
}
TRAINED = ["first", "both"]


def library_loss(name):
    """Return what to pass to the library for the loss LOSSES[name]."""
    return {"pseudo_huber": sg.PseudoHuber(SCALE), "log_cosh": sg.LogCosh(SCALE)}.get(name, name)


def tensor(values):
    return torch.tensor(np.array(values, dtype=np.float64))


def derivatives(function, points, order):
    """Return an elementwise function and its derivatives up to `order`, at each point."""
    z = tensor(points).requires_grad_()
    found = [function(z)]
    for _ in range(order):
        slope = None
        if found[-1].requires_grad:
            (slope,) = torch.autograd.grad(found[-1].sum(), z, create_graph=True, allow_unused=True)
        found.append(torch.zeros_like(z) if slope is None else slope)
    return [values.detach().numpy() for values in found]


def sample(n, d, loss="squared", outputs=1, seed=0):
    """Return inputs of norm near 1 and noisy bounded targets, which are ±1 for "logistic"."""
    generator = np.random.default_rng(seed)
    X = generator.standard_normal((n, d)) / np.sqrt(d)
    y = np.sin(2 * X.sum(axis=1, keepdims=True)) + generator.uniform(-0.7, 0.7, (n, outputs))
    y = np.sign(y) if loss == "logistic" else y
    return X, y[:, 0] if outputs == 1 else y


def network(d, width, activation="tanh", trained="first", outputs=1, scaling=0.6, seed=1):
    """Return a network with no symmetry that could hide a mistake."""
    generator = np.random.default_rng(seed)
    output = generator.standard_normal(width if outputs == 1 else (width, outputs))
    return sg.TwoLayerNet(
        generator.standard_normal((width, d)), output, activation, scaling, trained
    )


def weights_of(model):
    if isinstance(model, sg.LinearModel):
        return model.coefficients.ravel()
    parts = [model.hidden, model.output] if model.trained == "both" else [model.hidden]
    return np.concatenate([part.ravel() for part in parts])


def forward(model, w, X):
    """Return the predictions (n, k) of the model's architecture at the weights w."""
    if isinstance(model, sg.LinearModel):
        return X @ w.reshape(X.shape[1], -1)
    width, d = model.hidden.shape
    output = w[width * d :] if model.trained == "both" else tensor(model.output)
    neurons = ACTIVATIONS[model.activation](X @ w[: width * d].reshape(width, d).T)
    return neurons @ output.reshape(width, -1) / width**model.scaling


def predictions(model, w, X):
    return forward(model, tensor(w), tensor(X)).numpy()


def row_losses(model, w, X, y, loss):
    f = tensor(predictions(model, w, X))
    return LOSSES[loss](f, tensor(y).reshape(f.shape)).sum(dim=1).numpy()


def risk_function(model, X, y, loss, weights=None):
    """Return w ↦ Σ_i weights_i·loss_i, with weights of 1/n by default."""
    inputs, targets = tensor(X), tensor(y).reshape(len(X), -1)
    shares = tensor(np.full(len(X), 1 / len(X)) if weights is None else weights)
    return lambda w: shares @ LOSSES[loss](forward(model, w, inputs), targets).sum(dim=1)


def gradient(function, w):
    point = tensor(w).requires_grad_()
    return torch.autograd.grad(function(point), point)[0].numpy()


def dense_hessian(function, w):
    return torch.autograd.functional.hessian(function, tensor(w)).numpy()


def hessian(model, X, y, loss="squared", weights=None):
    return dense_hessian(risk_function(model, X, y, loss, weights), weights_of(model))


def eigenvalue_range(model, X, y, loss="squared"):
    return np.linalg.eigvalsh(hessian(model, X, y, loss))[[0, -1]]


def jacobian(model, X):
    """Return ∂f/∂w, shaped (n·k, p)."""
    return torch.autograd.functional.jacobian(
        lambda w: forward(model, w, tensor(X)).ravel(), tensor(weights_of(model))
    ).numpy()


def descend(model, X, y, loss, step_sizes, divisor=None):
    """Return every iterate (steps + 1, p) of descent on the summed loss over `divisor`."""
    risk = risk_function(model, X, y, loss, np.full(len(X), 1 / (divisor or len(X))))
    path = [weights_of(model)]
    for step_size in step_sizes:
        path.append(path[-1] - step_size * gradient(risk, path[-1]))
    return np.array(path)


def spectral_norm(model, w):
    """Return the spectral norm of the matrix that has a row for each neuron, or each input."""
    if isinstance(model, sg.LinearModel):
        return np.linalg.norm(w.reshape(len(model.coefficients), -1), 2)
    width, d = model.hidden.shape
    parts = [w[: width * d].reshape(width, d), w[width * d :].reshape(width, -1)]
    return np.linalg.norm(np.hstack(parts), 2)


def assert_close(actual, expected, tolerance=1e-9):
    """Compare shapes exactly, and values to a fraction of the largest expected one."""
    expected = np.asarray(expected)
    assert np.shape(actual) == expected.shape
    slack = tolerance * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=slack, equal_nan=False)


def named_bounds(run, **declared):
    return {bound.name: bound for bound in sg.bounds(run, **declared)}


@dataclass(frozen=True)
class Product(sg.Model):
    """f(x) = a·b·x: a user's model, with the protocol's required members and no extras."""

    a: float
    b: float
    n_features = 1
    n_outputs = 1

    @property
    def parameters(self):
        return np.array([self.a, self.b])

    def with_parameters(self, parameters):
        return Product(*map(float, parameters))

    def predict(self, X):
        return self.a * self.b * np.asarray(X)

    def jacobian_product(self, X, direction):
        return (self.b * direction[0] + self.a * direction[1]) * np.asarray(X)

    def jacobian_transpose_product(self, X, coefficients):
        return np.vdot(X, coefficients) * np.array([self.b, self.a])

    def hessian_operator(self, X, y, loss="squared", weights=None):
        x, targets = tensor(X).ravel(), tensor(y).ravel()
        shares = 1 / len(x) if weights is None else tensor(weights)
        matrix = dense_hessian(
            lambda w: (shares * (w[0] * w[1] * x - targets) ** 2 / 2).sum(), self.parameters
        )
        return lambda direction: matrix @ direction
