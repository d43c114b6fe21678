description: "A few minutes on a laptop: EfficientNet-B0 on the shipped grocery photos"
model:
  {backbone: "timm:tf_efficientnet_b0.ns_jft_in1k", pooling: mean, neck: linear-bn, neck_init: orthogonal, dim: 384}
loss: {scale: 8, margin: 0.3, min_margin: null, sub_centers: 1, centre_init: embedding}
augment: {shift: 0.1, cutout: 0}
stages:
  head: {train: [neck, head], cached_views: 3, epochs: 15, batch_size: 32, lr: 1e-3, neck_lr_ratio: 3}
  # The last blocks, on the validation photos too, once those have decided on re-ranking.
  tune: {holdout: false, last_blocks: 5, epochs: 3, batch_size: 32, lr: 1e-3, neck_lr_ratio: 0.3, warmup_epochs: 0.5}
