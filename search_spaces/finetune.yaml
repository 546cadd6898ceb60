description: Fine-tune pretrained weights, gently in the body and faster in the head. Downloads the weights.
data: digits
model: {name: resnet18, weights: pretrained}
epochs: 4
batch_size: 32
optimizer: {name: adamw, weight_decay: {loguniform: [1e-3, 0.1], guess: 0.02}}
lr:
  - {loguniform: [2e-5, 3e-3], guess: 5e-4}
  - {loguniform: [3e-4, 3e-2], guess: 3e-3}
schedule: {name: cosine, warmup_epochs: 10%}
label_smoothing: 0.1
search: {trials: 12}
