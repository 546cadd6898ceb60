description: A regression on Friedman's first problem, or with --data on a CSV file whose last column is the target.
task: {name: regression.py:Regression, huber_delta: {loguniform: [0.1, 3]}}
data: friedman
model: {name: regression.py:make_model, args: {width: {choice: [32, 64, 128]}}}
epochs: 20
batch_size: 32
optimizer: {name: adamw, weight_decay: 0.01}
lr: {loguniform: [1e-3, 0.05], guess: 0.01}
search: {trials: 12}
