description: "The Universal 2022 order of training at laptop size: DINOv2-S to 64-d"
model:
  backbone: "timm:vit_small_patch14_dinov2.lvd142m"
  pooling: token
  dropout: 0.2
  neck: linear
  neck_init: orthogonal
  dim: 64
loss: {scale: 30, margin: 0.5, min_margin: null, sub_centers: 1, centre_init: embedding}
augment: {shift: 0.1, cutout: 0}
stages:
  head: {train: [neck, head], cached_views: 1, epochs: 18, batch_size: 64, lr: 1e-2, neck_lr_ratio: 0.1}
  backbone: &backbone {train: [backbone], last_blocks: 4, epochs: 1, batch_size: 16, lr: 1e-5, warmup_epochs: 0.3}
  # Patches of 14 at a step of 12. The validation photos join in; their classes' centres start at their embeddings.
  overlap: {<<: *backbone, holdout: false, size: 242, patch_stride: 12, epochs: 2}
