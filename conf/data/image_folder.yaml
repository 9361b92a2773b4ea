_target_: runner_plugins.data.image_folder.ImageFolder
path: null  # *.jpg or CLASS/*.jpg, or the same below train/, test/ and optionally val/
size: null  # side of the square; null: the images' own, up to 224
channels: null  # 1 or 3; null: 1 if every image is grey
mean: null  # inputs are (pixel / 255 - mean) / std
std: null
classes: null  # the labels in the order of the model's outputs, or `sorted`
pretrained: ${oc.select:model.name,null}  # whose preprocessing and labels to use
batch_size: 32
num_workers: 0
