base: _landmark
description: "Landmark 2021: the 2020 second place's EfficientNet-B5, at 704 px"
model:
  backbone: "timm:tf_efficientnet_b5.ra_in1k"  # assumed: which ImageNet weights
  pooling: gem
  learn_gem_p: false
  neck: linear-bn
loss: {scale: 30, margin: 0.3, min_margin: null, sub_centers: 1, label_smoothing: 0.1}
augment: {warp: 0, cutout: 0}
stage_defaults:
  {optimizer: sgd, lr: 0.01, weight_decay: 1e-5, schedule: constant, warmup_epochs: 0, batch_size: 32, worker_batch: 8}
stages:
  small: {data: gldv2/clean, size: 448, epochs: 8}
  medium: {data: gldv2/extended, size: 448, epochs: 8}  # assumed: epochs
  # assumed: epochs, batch, the lowest of the published rates, and 704 px (the write-up says 768)
  large: {data: gldv2/extended, size: 704, epochs: 2, lr: 0.0025}
