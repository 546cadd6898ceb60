"""Train a small network on scikit-learn's digits. The script knows nothing of the search."""

import argparse
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn

TRAIN_COUNT = 1400

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--width", type=int, default=64)
parser.add_argument("--epochs", type=int, default=8)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--save-dir", type=Path, default=Path("."))
arguments = parser.parse_args()

torch.manual_seed(arguments.seed)
digits = load_digits()
images = torch.tensor(digits.data, dtype=torch.float32) / 16
labels = torch.tensor(digits.target)
model = nn.Sequential(nn.Linear(64, arguments.width), nn.ReLU(), nn.Linear(arguments.width, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=arguments.lr, momentum=0.9)

best_accuracy = 0.0
for epoch in range(1, arguments.epochs + 1):
    for indices in torch.randperm(TRAIN_COUNT).split(32):
        loss = nn.functional.cross_entropy(model(images[indices]), labels[indices])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    with torch.no_grad():
        accuracy = (model(images[TRAIN_COUNT:]).argmax(1) == labels[TRAIN_COUNT:]).float().mean().item()
    print(f"epoch {epoch}: loss={loss.item():.4f} val_acc={accuracy:.4f}")
    if accuracy > best_accuracy:
        best_accuracy = accuracy
        torch.save(model.state_dict(), arguments.save_dir / "model.pt")
