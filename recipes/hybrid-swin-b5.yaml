base: hybrid-swin-b3
description: "Landmark 2021: Swin-B on EfficientNet-B5 features, ending at 448 px with the stride trick"
model: {cnn: "timm:tf_efficientnet_b5.ns_jft_in1k"}
stages:
  large: {size: 448, stem_stride: 1, warmup_epochs: 1, batch_size: 64, worker_batch: 8, lr: 5e-5}
