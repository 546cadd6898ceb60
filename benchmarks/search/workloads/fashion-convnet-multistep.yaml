description: The built-in convnet on Fashion-MNIST. SGD, multistep.
data: {source: fashion, size: 8, limit: 7680, val: 2000, test: 2000, augment: {crop: 1, flip: true}}
model: {name: convnet, args: {width: 16}}
epochs: 10
optimizer: {name: sgd, weight_decay: {loguniform: [1e-6, 1e-2]}, momentum: {uniform: [0.5, 0.97]}}
lr: {loguniform: [1e-4, 1]}
schedule: multistep
label_smoothing: {uniform: [0, 0.3]}
