import imageio.v3 as iio
import numpy as np
import pytest
import torch
from torch import distributions

from tests.tasks.spaces import GENERATE, set_task_settings
from tune_harness.models import vae
from tune_harness.tasks.grid import SAMPLES_FILE, render_grid_png
from tune_harness.training.evaluation import evaluate_model

CLASS_MEANS = """
import torch
from torch import nn

class Means(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.means = nn.Embedding.from_pretrained(torch.zeros(num_classes, 64), freeze=False)

    def loss(self, images, labels):
        return (self.means(labels) - images.view(len(images), -1)).square().sum(1)

    def sample(self, count, labels):
        return self.means(labels).view(count, 1, 8, 8)
"""


def test_vae_loss_is_negative_elbo():
    model = vae(1, 9)
    images = torch.rand(4, 1, 9, 9).round()
    mean, log_variance = model.encode(images)
    posterior = distributions.Normal(mean, (log_variance / 2).exp())
    torch.manual_seed(0)
    pixels = distributions.Bernoulli(model.decode(posterior.rsample()))
    divergence = distributions.kl_divergence(posterior, distributions.Normal(0, 1)).sum(1)
    torch.manual_seed(0)
    torch.testing.assert_close(model.loss(images), (-pixels.log_prob(images).sum((1, 2, 3)), divergence))


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 28, 28), (3, 33, 18), (2, 5, 64)])
def test_vae_preserves_image_shape(shape):
    model = vae(shape[0], shape[1:], width=2, hidden=4)
    assert model.sample(3).shape == model(torch.rand(3, *shape)).shape == (3, *shape)


@pytest.mark.slow
def test_kl_weight_changes_loss_but_not_metrics(create_trainer):
    plain = create_trainer(set_task_settings(GENERATE, kl_weight=1))
    heavy = create_trainer(set_task_settings(GENERATE, kl_weight=4) | {"seed": 7, "batch_size": 10})
    row = plain.train_until().row
    heavy.model.load_state_dict(plain.model.state_dict())
    scores = evaluate_model(heavy.task, heavy.model, "val", heavy.device)
    assert scores == {name: row[f"val_{name}"] for name in ("loss", "reconstruction", "kl")}
    assert scores["loss"] == pytest.approx(scores["reconstruction"] + scores["kl"])

    images = torch.cat([batch[0] for batch in plain.task.context.split("val").parts["digits"].batches(50)])
    assert (images.min(), images.max()) == (0, 1)
    torch.manual_seed(0)
    reconstruction, kl = (term.mean().item() for term in plain.model.loss(images))
    assert scores["loss"] == pytest.approx(reconstruction + kl)
    torch.manual_seed(0)
    assert heavy.task.loss(heavy.model, (images, images[:, 0, 0, 0])).item() == pytest.approx(reconstruction + 4 * kl)


def test_generate_accepts_unlabeled_images(tmp_path, create_trainer):
    for number, image in enumerate(np.random.default_rng(0).integers(256, size=(20, 12, 10, 3), dtype=np.uint8)):
        iio.imwrite(tmp_path / f"{number}.png", image)
    trainer = create_trainer(GENERATE | {"data": str(tmp_path)})
    assert trainer.train_until().row["val_loss"] > 0
    assert iio.imread(trainer.save()[SAMPLES_FILE]).shape == (3 * (48 + 2), 3 * (40 + 2), 3)


def test_generate_passes_labels_to_user_model(tmp_path, create_trainer):
    (tmp_path / "means.py").write_text(CLASS_MEANS)
    model = f"{tmp_path}/means.py:Means"
    trainer = create_trainer(set_task_settings(GENERATE, kl_weight=1) | {"model": model, "lr": 0.05, "epochs": 4})
    rows = [trainer.train_until().row for _ in range(4)]
    images, labels = next(trainer.task.context.split("train").parts["digits"].batches(2000))
    means = torch.stack([images[labels == label].mean(0) for label in range(9)])
    cells = torch.from_numpy(iio.imread(trainer.save()[SAMPLES_FILE])).view(3, 50, 3, 50)[:, 1:49:6, :, 1:49:6]
    torch.testing.assert_close(cells.transpose(1, 2).reshape(9, 1, 8, 8) / 255, means, rtol=0, atol=0.1)
    assert set(rows[-1]) == {"epoch", "lr", "train_loss", "val_loss"}


def test_render_grid_png_arranges_and_clamps_images():
    shades = torch.tensor([0.2, 0.4, 7, -1, torch.nan])
    grid = iio.imread(render_grid_png(shades.view(5, 1, 1, 1).expand(5, 1, 48, 48)))
    assert grid.shape == (100, 150)
    assert grid[25::50, 25::50].tolist() == [[51, 102, 255], [0, 0, 128]]


def test_shipped_space_minimizes_loss(run_launch_checks):
    objective = run_launch_checks("generate").objective
    assert (objective.metric, objective.mode) == ("val_loss", "min")
