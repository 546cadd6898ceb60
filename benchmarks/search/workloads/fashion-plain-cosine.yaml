description: A convnet without batch norm on Fashion-MNIST. SGD, cosine.
data: {source: fashion, size: 8, limit: 7680, val: 2000, test: 2000, augment: {crop: 1, flip: true}}
model: {name: small.py:convnet, args: {norm: false}}
epochs: 12
optimizer: {name: sgd, weight_decay: {loguniform: [1e-6, 1e-2]}}
lr: {loguniform: [1e-4, 1]}
label_smoothing: {uniform: [0, 0.3]}
init: {name: normal, std: {loguniform: [3e-3, 0.3]}}
clip_norm: 5
