description: Learning rates for the body and the head.
data: digits
epochs: 12
batch_size: 64
lr:
  - {loguniform: [1e-3, 1], guess: 0.05}
  - {loguniform: [1e-3, 1], guess: 0.05}
schedule: {name: cosine, warmup_epochs: 10%}
label_smoothing: 0.1
