# tune-harness --space examples/script/space.yaml --out runs/script
# tune-harness export runs/script --to best/
description: An argparse script, unchanged.
command: [python, train.py, --lr, "{lr}", --width, "{width}", --epochs, "{epochs}", --seed, "{seed}",
          --save-dir, "{output_directory}"]
params:
  lr: {loguniform: [1e-3, 1], guess: 0.1}
  width: {logint: [16, 256], guess: 64}
epochs: 8
search: {metric: val_acc, mode: max, trials: 12}
