import os

import onnxruntime
import pytest
import torch
from torch import nn

from tune_harness.errors import HarnessError
from tune_harness.models import convnet
from tune_harness.weights import GRAPH_SUFFIXES, write_graph

pytestmark = pytest.mark.slow


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize("suffix", GRAPH_SUFFIXES)
def test_write_graph_is_silent_and_accepts_any_batch_size(tmp_path, capfd, suffix):
    torch.manual_seed(0)
    module = nn.Sequential(
        Apply(lambda x: x.float().view(len(x), 2, 9, 20) / 255), convnet(3, 2, (9, 20), width=4, depth=2)
    )
    images = torch.randint(256, (11, 2, 9, 20), dtype=torch.uint8)
    write_graph(module, images[:1], path := tmp_path / f"m{suffix}")
    assert capfd.readouterr() == ("", "")
    assert list(tmp_path.iterdir()) == [path]
    if suffix == ".onnx":
        logits = torch.tensor(onnxruntime.InferenceSession(path).run(None, {"input": images.numpy()})[0])
    else:
        logits = torch.export.load(path).module()(images)
    torch.testing.assert_close(logits, module.eval()(images))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "data-dependent"),
        (lambda x: x + (1 if torch.compiler.is_exporting() else 0), "outputs differ"),
        (lambda x: x.reshape(3, 2), "can't be written"),
    ],
)
@pytest.mark.parametrize("suffix", GRAPH_SUFFIXES)
def test_write_graph_rejects_graph_that_differs_from_model(tmp_path, capfd, function, message, suffix):
    with pytest.raises(HarnessError, match=message):
        write_graph(Apply(function), torch.ones(3, 2), tmp_path / f"m{suffix}")
    assert capfd.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="requires /dev/full")
@pytest.mark.parametrize("suffix", GRAPH_SUFFIXES)
def test_write_graph_names_full_disk(tmp_path, suffix):
    (path := tmp_path / f"m{suffix}").symlink_to("/dev/full")
    with pytest.raises(HarnessError, match=f"Could not write m{suffix}: No space left on device"):
        write_graph(nn.Linear(2, 2), torch.ones(3, 2), path)
