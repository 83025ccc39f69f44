"""A run's models as names and arrays, and back. A module's code is never stored."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from numpy.typing import ArrayLike

from stablegd.backends.pytorch.entry import from_torch
from stablegd.base.archive import Arrays, Document
from stablegd.base.arrays import Floats, as_vector
from stablegd.base.errors import InputError
from stablegd.base.rows import Packed
from stablegd.models.examples import ReadsOwnRows
from stablegd.models.linear import LinearModel
from stablegd.models.three_layer import ThreeLayerNet
from stablegd.models.two_layer import TwoLayerNet
from stablegd.training.recipe import Missing

# Each kind's class, and the file's keys for its arrays and its settings, which are its arguments
BUILT_IN: dict[str, tuple[type, tuple[str, ...], tuple[str, ...]]] = {
    "linear": (LinearModel, ("coefficients",), ()),
    "two_layer": (TwoLayerNet, ("hidden", "output"), ("activation", "scaling", "trained")),
    "three_layer": (ThreeLayerNet, ("first", "middle", "output"), ("activation", "scaling")),
}


@dataclass(frozen=True, eq=False, repr=False)
class AbsentModel:
    """The weights of a model whose code is not in the file. It cannot predict.

    Attributes:
        stored: What `store_start` gave, so that saving it again loses nothing.
    """

    n_features: int
    n_outputs: int
    parameters: Floats
    stored: tuple[Document, Arrays]
    buffers: Mapping[str, Packed] = field(default_factory=dict)

    code = Missing("its model's code (pass model=module to load_run)")
    predict = gradient = hessian_operator = jacobian_product = jacobian_transpose_product = code
    module = property(code)

    def __repr__(self) -> str:
        return f"AbsentModel({self.parameters.size:,} trained parameters)"

    def with_parameters(self, parameters: ArrayLike) -> Self:
        return replace(self, parameters=as_vector(parameters, self.parameters.size, "parameters"))

    def with_buffers(self, buffers: Mapping[str, Packed]) -> Self:
        return replace(self, buffers=buffers)


def buffers_of(model: Any) -> Mapping[str, Packed]:
    """Return the buffers that training has changed."""
    buffers: Mapping[str, Packed] = getattr(getattr(model, "network", model), "buffers", {})
    return buffers if isinstance(model, ReadsOwnRows | AbsentModel) else {}


def store_start(model: Any) -> tuple[Document, Arrays]:
    """Return what all of a run's models share. A subclass may compute anything, so it is custom."""
    if isinstance(model, AbsentModel):
        return model.stored
    document: Document = {"kind": "custom", "inputs": model.n_features, "outputs": model.n_outputs}
    for kind, (built_in, arrays, settings) in BUILT_IN.items():
        if type(model) is built_in:
            document |= {"kind": kind} | {key: getattr(model, key) for key in settings}
            return document, {f"model/{key}": getattr(model, key) for key in arrays}
    if not isinstance(model, ReadsOwnRows) or not hasattr(model, "network"):
        return document, {}
    module, trained = model.as_trained(), model.parameter_names  # type: ignore[attr-defined]
    tensors = _tensors(module)
    document |= {
        "kind": "module",
        "tensors": _signature(tensors),
        "trained": list(trained),
        "training": [name for name, layer in module.named_modules() if layer.training],
        "chunk_rows": model.network.chunk_rows,
    }
    fixed = {}
    for number, (name, tensor) in enumerate(tensors.items()):
        if name not in trained:
            # NumPy has no bfloat16, and float32 holds every narrower float exactly.
            narrow = tensor.is_floating_point() and tensor.itemsize < 4
            fixed[f"model/{number}"] = (tensor.float() if narrow else tensor).numpy(force=True)
    return document, fixed


def restore_start(document: Document, arrays: Arrays, weights: Floats) -> Any:
    """Return a built-in model whole, and any other as an `AbsentModel`."""
    if document["kind"] in ("module", "custom"):
        stored = document, {key: arrays[key] for key in arrays if key.startswith("model/")}
        return AbsentModel(int(document["inputs"]), int(document["outputs"]), weights, stored)
    built_in, keys, settings = BUILT_IN[document["kind"]]
    return built_in(*(arrays[f"model/{key}"] for key in keys), *(document[key] for key in settings))


def adopt(document: Document, arrays: Arrays, given: Any, weights: Floats) -> Any:
    """Return a copy of the user's model with the file's weights, buffers and modes."""
    if document["kind"] != "module":
        if getattr(getattr(given, "parameters", None), "shape", None) != weights.shape:
            raise mismatch(f"the run's model is no module, and has {weights.size:,} parameters")
        return given.with_parameters(weights)
    wrapped: Any = given if isinstance(given, ReadsOwnRows) else from_torch(given)
    module = wrapped.as_trained()
    tensors = _tensors(module)
    here, there = _signature(tensors), document["tensors"]
    for name in here | there:
        if here.get(name) != there.get(name):
            raise mismatch(
                f"{name} is {here.get(name, 'absent')} here, and {there.get(name, 'absent')} there"
            )
    for name, weight in module.named_parameters():
        weight.requires_grad_(name in document["trained"])
    for name, layer in module.named_modules():
        layer.training = name in document["training"]
    for number, name in enumerate(there):
        if name not in document["trained"]:
            tensors[name].detach().copy_(tensors[name].new_tensor(arrays[f"model/{number}"]))
    model = from_torch(module, chunk_rows=document["chunk_rows"])
    if list(model.parameter_names) != document["trained"]:
        raise mismatch("its parameters come in another order")
    return model.with_parameters(weights)


def mismatch(cause: str) -> InputError:
    return InputError(
        f"model is not the one in the file: {cause}. Build it as it was built for training. Its "
        "weights do not matter."
    )


def _tensors(module: Any) -> dict[str, Any]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _signature(tensors: Mapping[str, Any]) -> dict[str, str]:
    return {name: f"{tensor.dtype} {tuple(tensor.shape)}" for name, tensor in tensors.items()}
