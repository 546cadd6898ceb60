description: The built-in MLP on Fashion-MNIST, for 18 epochs. AdamW, cosine.
data: {source: fashion, size: 14, limit: 7680, val: 2000, test: 2000}
model: {name: mlp, args: {dropout: {uniform: [0, 0.5]}}}
epochs: 18
optimizer: {name: adamw, weight_decay: {loguniform: [1e-4, 1]}}
lr: [{loguniform: [1e-5, 0.1]}, {loguniform: [1e-5, 0.1]}]
