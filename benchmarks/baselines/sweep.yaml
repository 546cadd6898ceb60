description: The sweep that the baselines run. compare.py fills in the data, the model and the rates.
data: {limit: 12800, val: 2000, augment: {crop: 2, flip: true}}
model: nets.py:convnet
epochs: 3
batch_size: 128
optimizer: {name: sgd, momentum: 0.9, weight_decay: 5e-4}
schedule: cosine
label_smoothing: 0.1
clip_norm: 5
search: {stop: none}
