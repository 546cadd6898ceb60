objective: train.py:train
params:
  lr: {loguniform: [1e-4, 0.1], guess: 0.003}
  dropout: {uniform: [0, 0.5]}
epochs: 8
search: {metric: val_accuracy, mode: max, trials: 12}
