description: MAML on Omniglot, 5-way 1-shot, with the paper's settings. Downloads the data, and its 60,000 steps want a GPU.
task:
  name: few_shot
  ways: 5
  shots: 1
  queries: 1
  inner_lr: 0.4
  inner_steps: 1
  eval_inner_steps: 3
  episodes: 32000
  eval_episodes: 600
  rotations: true
  invert: true
data: {source: omniglot, size: 28, val: 100}
model: {name: conv4, args: {width: 64, strided: true}}
epochs: 60
batch_size: 32
optimizer: {name: adam, weight_decay: 0}
lr: 0.001
schedule: constant
init: xavier
