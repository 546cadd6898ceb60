description: Cosine against multistep decay, each with its warm-up and learning rate.
data: digits
epochs: 12
batch_size: 64
lr: {loguniform: [5e-3, 0.5], guess: 0.05}
schedule:
  name: {choice: [cosine, multistep], guess: cosine}
  warmup_epochs: {uniform: [0%, 25%], guess: 10%}
  milestones: {choice: [[50%, 75%], [30%, 60%, 85%]]}
  gammas: {loguniform: [0.05, 0.5], guess: 0.1}
