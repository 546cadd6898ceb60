description: A convnet that was trained on Fashion-MNIST, fine-tuned on CIFAR-10 for 30 epochs. AdamW, cosine.
data: {source: cifar, size: 8, limit: 2560, val: 2000, augment: {crop: 1, flip: true}}
model: {name: small.py:convnet, weights: fashion.pt}
epochs: 30
optimizer: {name: adamw, weight_decay: {loguniform: [1e-4, 1]}}
lr: [{loguniform: [1e-5, 0.1]}, {loguniform: [1e-5, 0.1]}]
label_smoothing: {uniform: [0, 0.3]}
