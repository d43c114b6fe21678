description: "The Landmark 2021 routine at laptop size: DOLG on EfficientNet-B0, three stages"
model:
  backbone: "timm:tf_efficientnet_b0.ns_jft_in1k"
  pooling: dolg
  dolg_width: 512
  dilations: [1, 2, 3]
  neck: linear-bn
  neck_init: orthogonal
loss: {scale: 10, margin: 0.3, min_margin: null, sub_centers: 1, centre_init: embedding}
augment: {shift: 0.1, cutout: 0}
stage_defaults: {last_blocks: 5, batch_size: 32, lr: 1e-3, warmup_epochs: 0.5}
stages:
  small: {data: gldv2/clean, size: 160, epochs: 4}
  medium: {data: gldv2/extended, size: 224, epochs: 4, backbone_lr_ratio: 0.5}
  large: {data: gldv2, holdout: false, size: 288, epochs: 4, lr: 5e-4, backbone_lr_ratio: 0.5}
