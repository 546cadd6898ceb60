description: The built-in convnet on CIFAR-10, with six settings. SGD, cosine with warm-up.
data: {source: cifar, size: 8, limit: 5120, val: 2000, augment: {crop: 1, flip: true}}
model: {name: convnet, args: {width: 16}}
epochs: 12
optimizer: {name: sgd, weight_decay: {loguniform: [1e-5, 5e-3]}}
lr: [{loguniform: [1e-3, 1]}, {loguniform: [1e-3, 1]}]
schedule: {name: cosine, warmup_epochs: {uniform: [0%, 15%]}}
label_smoothing: {uniform: [0, 0.2]}
init: {name: normal, std: {loguniform: [0.01, 0.2]}}
clip_norm: 5
