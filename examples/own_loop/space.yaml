objective: train.py:train
params:
  lr: {loguniform: [1e-4, 0.1], guess: 0.003}
  width: {logint: [16, 512]}
epochs: 10
search: {metric: val_loss, mode: min, trials: 20}
