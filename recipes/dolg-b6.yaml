base: dolg-b7  # assumed: its small and medium stages, the only ones published
description: "Landmark 2021: DOLG on EfficientNet-B6, ending at 768 px"
model: {backbone: "timm:tf_efficientnet_b6.ns_jft_in1k"}
stages:
  large: {size: 768, stem_stride: null, epochs: 7, batch_size: 80, worker_batch: 10, lr: 1e-4}
