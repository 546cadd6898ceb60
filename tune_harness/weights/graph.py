"""Writing a model as a graph that runs without its source code."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

from tune_harness.errors import HarnessError, InputError

Forward = Callable[[Tensor], Tensor]

_CHECKED_BATCH_SIZES = (1, 2, 5)
_TOLERANCE = 1e-3


def write_graph(module: nn.Module, example: Tensor, path: Path) -> None:
    """Write a module as a graph with a dynamic batch dimension, and verify the file against the module.

    Args:
        module: The module to trace. It is put in evaluation mode.
        example: An input batch, on which the file is verified.
        path: The file. Its suffix names the format.

    Raises:
        InputError: The suffix is unknown, or its libraries are not installed.
        HarnessError: The module can't be traced, the graph gives other outputs, or the file could not be written.
    """
    suffix = path.suffix.lower()
    if suffix not in _WRITERS:
        raise InputError(f"'{path}': the suffix of a graph must be {' or '.join(_WRITERS)}.")
    if suffix == ".onnx" and not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise InputError("Writing .onnx needs an extra: pip install 'tune-harness[onnx]'")
    module.eval()
    # The file keeps the traced input, so it must not be a real sample. A batch of 1 would be fixed in the graph.
    zeros = example.new_zeros(3, *example.shape[1:])
    try:
        with _disable_output(), torch.no_grad():
            run_graph = _WRITERS[suffix](module, zeros, path)
            for size in _CHECKED_BATCH_SIZES:
                batch = example[torch.arange(size) % len(example)]
                _compare_outputs(run_graph(batch.clone()), module(batch))
    except Exception as error:
        path.unlink(missing_ok=True)
        if isinstance(error, OSError):
            raise HarnessError(f"Could not write {path.name}: {error.strerror or error}.") from error
        raise HarnessError(f"The model can't be written as {suffix}: {_describe_root_cause(error)}") from error


def _write_pt2(module: nn.Module, zeros: Tensor, path: Path) -> Forward:
    trace = partial(torch.export.export, module, (zeros,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    try:
        program = trace(strict=False)
    except torch._dynamo.exc.UserError:  # `len(x)` fixes the batch, unless the strict tracer reads the bytecode.
        program = trace(strict=True)
    # Python writes the file, because PyTorch's writer reports a full disk as an unrelated internal error.
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    path.write_bytes(buffer.getvalue())
    return torch.export.load(path).module()


def _write_onnx(module: nn.Module, zeros: Tensor, path: Path) -> Forward:
    import onnxruntime

    torch.onnx.export(
        module,
        (zeros,),
        path,
        input_names=["input"],
        output_names=["output"],
        dynamic_shapes=({0: "batch"},),
        dynamo=True,
        external_data=False,
        verbose=False,
    )
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda batch: torch.from_numpy(session.run(None, {"input": batch.numpy()})[0])


def _compare_outputs(actual: Tensor, expected: Tensor) -> None:
    if actual.shape != expected.shape:
        raise ValueError(f"the file gives the shape {list(actual.shape)} where the model gives {list(expected.shape)}.")
    actual = actual.double()
    expected = expected.double()
    scale = expected.nan_to_num(0, 0, 0).abs().max().item()
    if not torch.allclose(actual, expected, rtol=0, atol=_TOLERANCE * scale + 1e-6):
        difference = (actual - expected).abs().max().item()
        raise ValueError(
            f"on a batch of {len(actual)} the file's outputs differ from the model's by up to {difference:.3g}."
        )


def _describe_root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def _disable_output() -> Iterator[None]:
    """Discard what the exporters print, warn and log about their internals."""
    disabled = logging.root.manager.disable
    logging.disable()
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled)


_WRITERS = {".onnx": _write_onnx, ".pt2": _write_pt2}
GRAPH_SUFFIXES = tuple(_WRITERS)
