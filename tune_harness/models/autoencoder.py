"""The built-in generative model."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from tune_harness.models.shapes import conv_output_shape

_GRID_SIDE = 7


class VariationalAutoencoder(nn.Module):
    """A standard normal prior, a diagonal normal posterior and Bernoulli pixels (Kingma and Welling, 2013)."""

    def __init__(self, in_channels: int, size: Sequence[int], width: int, hidden: int, latents: int) -> None:
        super().__init__()
        sizes = [tuple(size)]
        channels = [in_channels]
        while max(sizes[-1]) > _GRID_SIDE:
            channels.append(width * 2 ** min(len(sizes) - 1, 3))
            sizes.append(conv_output_shape(sizes[-1], 3, stride=2, padding=1))
        self.size = sizes[0]
        self.latents = latents
        grid = (channels[-1], *sizes[-1])
        encoder_layers: list[nn.Module] = []
        decoder_layers: list[nn.Module] = []
        for (outer, inner), (height, image_width) in zip(pairwise(channels), sizes, strict=False):
            encoder_layers += [nn.Conv2d(outer, inner, 3, 2, 1), nn.ReLU(inplace=True)]
            # A kernel of 4 doubles a side, and one of 3 gives one less.
            decoder_layers[:0] = [
                nn.ReLU(),
                nn.ConvTranspose2d(inner, outer, (4 - height % 2, 4 - image_width % 2), 2, 1),
            ]
        self.encoder = nn.Sequential(
            *encoder_layers, nn.Flatten(), *_create_hidden_layers(math.prod(grid), hidden, 2 * latents)
        )
        self.decoder = nn.Sequential(
            *_create_hidden_layers(latents, hidden, math.prod(grid)), nn.Unflatten(1, grid), *decoder_layers
        )

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the posterior's mean and the logarithm of its variance."""
        mean, log_variance = self.encoder(_resize_images(images, self.size)).float().chunk(2, dim=1)
        return mean, log_variance

    def decode(self, latents: Tensor) -> Tensor:
        """Return the images of `latents`, on the 0..1 scale."""
        return self.decoder(latents).sigmoid()

    def forward(self, images: Tensor) -> Tensor:
        """Reconstruct the images from the posterior's mean."""
        return _resize_images(self.decode(self.encode(images)[0]), images.shape[2:])

    def loss(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return for each image, in nats, the two terms of the negative ELBO: reconstruction and KL divergence."""
        mean, log_variance = self.encode(images)
        latents = torch.addcmul(mean, (log_variance / 2).exp(), torch.randn(mean.shape, device=mean.device))
        logits = _resize_images(self.decoder(latents).float(), images.shape[2:])
        reconstruction = functional.binary_cross_entropy_with_logits(logits, images, reduction="none").sum((1, 2, 3))
        return reconstruction, (mean.square() + log_variance.expm1() - log_variance).sum(1) / 2

    def sample(self, count: int) -> Tensor:
        """Decode `count` latents from the prior."""
        # Drawn on the CPU, so that a seed gives the same latents on every device.
        return self.decode(torch.randn(count, self.latents).to(next(self.parameters())))


def _create_hidden_layers(inputs: int, hidden: int, outputs: int) -> list[nn.Module]:
    return [nn.Linear(inputs, hidden), nn.ReLU(inplace=True), nn.Linear(hidden, outputs)]


def _resize_images(images: Tensor, size: Sequence[int]) -> Tensor:
    """Resize `images` if they have another size, as those of joined sources may."""
    return images if images.shape[2:] == tuple(size) else functional.interpolate(images, size, mode="bilinear")
