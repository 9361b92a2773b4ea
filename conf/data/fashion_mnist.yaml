_target_: runner_plugins.data.fashion_mnist.FashionMNIST
path: null  # null: Debian's dataset-fashion-mnist, else a download
augment: false  # random flips, and shifts of up to 2 pixels
batch_size: 128
num_workers: 0
