description: MAML, 5-way 1-shot, on drawings such as Omniglot's. The ten digits give five classes to train, five to validate and none to test.
task:
  name: few_shot
  queries: 3
  # The body's and the head's. Adapting only the head scores as well, and pays for a wider model.
  inner_lr: [0, {loguniform: [0.5, 2], guess: 1}]
  rotations: true
  reflections: true
data: {source: digits, augment: {crop: 2}}
model: {name: conv4, args: {width: 48, pool_first: true}}
epochs: 6
batch_size: 4
optimizer: {name: adamw, weight_decay: 0.01}
lr: {loguniform: [2e-3, 1e-2], guess: 0.005}
schedule: {name: cosine, warmup_epochs: 5%}
search: {trials: 4}
