base: hybrid-swin-b3
description: "Landmark 2021: Swin-B (window 12) on EfficientNet-B6 features at 384 px, ending with the stride trick"
model:
  backbone: "timm:swin_base_patch4_window12_384.ms_in22k_ft_in1k"
  cnn: "timm:tf_efficientnet_b6.ns_jft_in1k"
stages:
  swin: {size: 384, batch_size: 128, worker_batch: 16}  # assumed
  graft: {size: 384, cnn_level: 1, batch_size: 128, worker_batch: 16}  # assumed
  joint: {size: 384, cnn_level: 1, batch_size: 128, worker_batch: 16}  # assumed
  # assumed: level 2 with the stride trick, as the write-up says. The released code has level 1 and no trick.
  large:
    {size: 384, cnn_level: 2, stem_stride: 1, stop_after: 29, warmup_epochs: 1, batch_size: 128, worker_batch: 16,
     lr: 2.5e-4}
