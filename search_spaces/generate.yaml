description: A variational autoencoder's learning rate, latent size and KL weight. The data needs no labels.
task: {name: generate, kl_weight: {loguniform: [0.5, 2], guess: 1}}
data: digits
model: {name: vae, args: {latents: {choice: [8, 16, 32], guess: 16}}}
epochs: 12
batch_size: 64
optimizer: {name: adam, weight_decay: 0}
lr: {loguniform: [5e-4, 1e-2], guess: 0.003}
schedule: {name: cosine, warmup_epochs: 5%}
search: {trials: 12}
