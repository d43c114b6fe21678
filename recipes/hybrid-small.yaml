description: "The hybrid's five steps at laptop size: Swin-T on EfficientNet-B0 features"
model:
  backbone: "timm:swin_tiny_patch4_window7_224.ms_in1k"
  cnn: "timm:tf_efficientnet_b0.ns_jft_in1k"
  pooling: mean
  neck: linear-bn
  neck_init: orthogonal
loss: {scale: 10, margin: 0.3, min_margin: null, sub_centers: 1, centre_init: embedding}
augment: {shift: 0.1, cutout: 0}
validation: {photos: 0, classes: 0}  # every step trains on all photos, as the winner did
stage_defaults: {data: gldv2, batch_size: 16, lr: 1e-3, backbone_lr_ratio: 0.1, warmup_epochs: 0.5}
# Half the winner's sizes, so Swin always sees 28 x 28 tokens.
stages:
  swin: {size: 112, epochs: 3}
  graft: {size: 224, cnn_level: 2, train: [cnn], epochs: 1, warmup_epochs: 0.1, backbone_lr_ratio: 1}
  joint: {size: 224, cnn_level: 2, epochs: 3, backbone_lr_ratio: 0.2}
  large: {size: 448, cnn_level: 3, epochs: 4, backbone_lr_ratio: 0.2}
