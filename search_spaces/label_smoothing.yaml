description: How much to smooth the labels, beside the learning rate that suits it.
data: digits
epochs: 12
batch_size: 64
lr: {loguniform: [5e-3, 0.5], guess: 0.05}
schedule: {name: cosine, warmup_epochs: 10%}
label_smoothing: {uniform: [0, 0.3], guess: 0.1}
