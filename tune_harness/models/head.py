"""Finding a model's logits, and the layer that computes them."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from graphlib import TopologicalSorter

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from tune_harness.errors import InputError
from tune_harness.models.probing import disable_compiler, preserve_state, set_mode, unfreeze_parameters

Graph = dict[Node, list[Node]]
"""The inputs of each autograd node."""

# The autograd nodes that apply a matrix of weights to features. Norms and temperatures only scale them.
_APPLIES_WEIGHTS = re.compile(r"(Add|Badd|Addb|B)?mm|Linear|Trilinear|.*Conv|Embedding|Cdist|Euclid|.*Rnn", re.I)
# The autograd nodes whose output is a probability if their input is one.
_PRESERVES_PROBABILITIES = re.compile(
    r"View|UnsafeView|Reshape|Squeeze|Unsqueeze|Slice|Select|Permute|Transpose|TBack|Alias|Clone|ToCopy|Clamp|Mean"
    r"|Stack|Cat"
)


def get_logits(output: object) -> Tensor:
    """Return the logits in a model's output.

    Args:
        output: A tensor, a sequence that starts with one, or a mapping or object that has `logits`.

    Raises:
        InputError: `output` has none of these forms.
    """
    if isinstance(output, Tensor):
        return output
    if isinstance(output, Mapping):
        logits = output.get("logits", output.get("out"))
        if logits is None and len(output) == 1:
            (logits,) = output.values()
    else:
        logits = getattr(output, "logits", None)
        if logits is None and isinstance(output, tuple | list) and output:
            logits = output[0]
    if logits is None:
        actual = f"the keys {list(output)}" if isinstance(output, Mapping) else type(output).__name__
        raise InputError(
            f"model: its output must be a tensor, a tuple that starts with one, or hold 'logits'; got {actual}."
        )
    return get_logits(logits)


def check_logits(model: nn.Module, run: Callable[[], Tensor]) -> None:
    """Refuse a classifier that returns probabilities, to which the cross-entropy would apply a second softmax.

    Args:
        model: The classifier.
        run: Returns the output of `model` for a batch, with the shape (samples, classes).

    Raises:
        InputError: The output is that of a softmax or a sigmoid. Log-probabilities are valid logits.
    """
    with unfreeze_parameters(model):
        output = _run_with_autograd(model, run, training=False)
    activation = _find_output_activation(output)
    if activation:
        raise InputError(
            f"model: its output is that of a {activation}, but the loss requires logits and applies log_softmax "
            f"itself. Remove the final {activation} from the model. It has no weights, so saved weights still load."
        )


def find_head(model: nn.Module, run: Callable[[], Tensor]) -> frozenset[str]:
    """Find the layer with the longest chain of layers before it in the autograd graph, or all layers that tie.

    Args:
        model: The model to inspect. Its state is restored.
        run: Calls `model` and returns the result.

    Returns:
        The names of the head's parameters. A model that evaluates through a copy of its trained layers, such as an
        exponential moving average, has a head in each.

    Raises:
        InputError: The result depends on no parameter.
    """
    parameters: set[Tensor] = set(model.parameters())
    with unfreeze_parameters(model):
        graph = _get_graph(_run_with_autograd(model, run, training=False))
    weights = _find_last_weights(graph, parameters)
    if any(parameter.requires_grad for parameter in parameters - _get_leaves(graph)):
        training_graph = _get_training_graph(model, run)
        if weights.isdisjoint(_get_leaves(training_graph)):
            graph |= training_graph
            weights |= _find_last_weights(training_graph, parameters)
    if not graph:
        raise InputError("model: its output does not depend on any of its parameters, so it can't be trained.")
    members = weights.union(*(_get_layer_parameters(module, weights) for module in model.modules()))
    return frozenset(name for name, parameter in model.named_parameters() if parameter in members)


def _run_with_autograd(model: nn.Module, run: Callable[[], Tensor], *, training: bool) -> Tensor:
    # In training mode a model may update its own parameters, such as a moving average.
    state = preserve_state(model, model.parameters() if training else ())
    with (
        set_mode(model, training=training),
        state,
        torch.random.fork_rng([]),
        torch.inference_mode(False),
        torch.enable_grad(),
        disable_compiler(),
    ):
        return run()


def _get_training_graph(model: nn.Module, run: Callable[[], Tensor]) -> Graph:
    """Return the graph in training mode, or an empty one if the model raises. Training reports such an error."""
    with suppress(Exception), unfreeze_parameters(model):
        return _get_graph(_run_with_autograd(model, run, training=True))
    # Without `no_grad`, a model can update a parameter in place only while that parameter is frozen.
    with suppress(Exception):
        return _get_graph(_run_with_autograd(model, run, training=True))
    return {}


def _get_graph(result: Tensor) -> Graph:
    """Return the autograd graph of `result`. Its first key is the root."""
    graph: Graph = {}
    pending = [result.grad_fn] if result.grad_fn else []
    while pending:
        node = pending.pop()
        if node not in graph:
            graph[node] = _get_inputs(node)
            pending += graph[node]
    return graph


def _get_inputs(node: Node) -> list[Node]:
    return [child for child, _ in node.next_functions if child is not None]


def _get_leaves(graph: Graph) -> set[Tensor]:
    return {node.variable for node in graph if hasattr(node, "variable")}


def _find_output_activation(output: Tensor) -> str | None:
    values = output.detach().float()
    if values.min() < 0 or values.max() > 1:
        return None
    node = output.grad_fn
    while node and _PRESERVES_PROBABILITIES.match(node.name()):
        node = _get_inputs(node)[0]
    if node and node.name().startswith("Sigmoid"):
        return "sigmoid"
    # The sum also identifies a softmax that is written out, or averaged over an ensemble.
    if (values.sum(-1) - 1).abs().max() < 1e-3:
        return "softmax"
    return None


def _find_last_weights(graph: Graph, parameters: set[Tensor]) -> set[Tensor]:
    if not graph:
        return set()
    depths: dict[Node, int] = {}
    unapplied: dict[Node, set[Tensor]] = {}  # The parameters that a node is computed from, if it has no features.
    applied_by_depth: dict[int, set[Tensor]] = {}
    for node in TopologicalSorter(graph).static_order():
        depths[node] = max((depths[child] for child in graph[node]), default=0)
        sources = set().union(*(unapplied[child] for child in graph[node]))
        if hasattr(node, "variable") and node.variable in parameters:
            sources.add(node.variable)
        if _APPLIES_WEIGHTS.match(node.name()) and (matrices := {item for item in sources if item.dim() > 1}):
            depths[node] += 1
            applied_by_depth.setdefault(depths[node], set()).update(matrices)
        unapplied[node] = set() if depths[node] else sources
    if applied_by_depth:
        return applied_by_depth[max(applied_by_depth)]
    return unapplied[next(iter(graph))]


def _get_layer_parameters(module: nn.Module, weights: set[Tensor]) -> set[Tensor]:
    """Return the parameters that form one layer with those `weights` that `module` owns."""
    is_layer = all(name == "parametrizations" for name, _ in module.named_children())
    parameters: set[Tensor] = set(module.parameters(recurse=is_layer))
    owned = parameters & weights
    if is_layer and owned and any(hasattr(module, name) for name in ("weight", "weight_ih_l0")):
        return parameters
    # Among a container's own parameters, a bias is identified by its shape.
    return {item for item in parameters if item.dim() == 1 and any(len(item) in weight.shape for weight in owned)}
