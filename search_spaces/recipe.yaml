description: The whole recipe, with rates, schedule, smoothing, init, weight decay and clipping.
data: digits
epochs: 10
batch_size: 128
optimizer: {name: sgd, momentum: 0.9, weight_decay: {loguniform: [1e-5, 5e-3], guess: 5e-4}}
lr:
  - {loguniform: [5e-3, 1], guess: 0.1}
  - {loguniform: [2e-3, 0.5], guess: 0.03}
schedule:
  name: {choice: [cosine, multistep], guess: cosine}
  warmup_epochs: {uniform: [0%, 20%], guess: 10%}
  milestones: [50%, 75%]
label_smoothing: {uniform: [0, 0.2], guess: 0.1}
init: {name: normal, std: {loguniform: [0.01, 0.2], guess: 0.05}}
clip_norm: {choice: [null, 1, 5], guess: 5}
