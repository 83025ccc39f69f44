"""Every left-out run, trained separately and kept at every step."""

import numpy as np

import stablegd as sg


def left_out_runs(run):
    """Return each row's left-out prediction (steps + 1, n) and offset (steps + 1, n, p).

    A run on the other n − 1 rows divides by n − 1, which a smaller step makes up for.
    """
    n, every = len(run.X), range(run.steps + 1)

    def models(rows, factor):
        sizes = run.step_sizes * factor
        arguments = run.X[rows], run.y[rows], run.loss, sizes, run.steps
        return sg.train(run.start, *arguments, checkpoints=every, n_jobs=1).checkpoint_models

    full = np.array([model.parameters for model in models(np.arange(n), 1.0)])
    predictions, offsets = np.empty((len(every), n)), np.empty((len(every), n, full.shape[1]))
    for row in range(n):
        for step, model in enumerate(models(np.delete(np.arange(n), row), (n - 1) / n)):
            predictions[step, row] = model.predict(run.X[[row]]).item()
            offsets[step, row] = model.parameters - full[step]
    return predictions, offsets


def row_losses(run, predictions):
    return run.loss.value(predictions[..., None], run.y.reshape(-1, 1))


def standard_table(n, d, seed=0, noise=0.5):
    """Draw a table on the scale that `analyse` uses, and return it with its usual step size."""
    generator = np.random.default_rng(seed)
    X = np.column_stack([generator.normal(size=(n, d)) / np.sqrt(d), np.full(n, 0.5)])
    y = np.sin(3 * X[:, 0]) + X[:, -2] + noise * generator.normal(size=n)
    return X, (y - y.mean()) / y.std(), 1 / np.linalg.eigvalsh(X.T @ X / n)[-1]
