base: _landmark
description: "Landmark 2021: DOLG on EfficientNet-B7, ending at 448 px with the stride trick"
model: {backbone: "timm:tf_efficientnet_b7.ns_jft_in1k", pooling: dolg, dilations: [3, 6, 9]}
stages:
  small: {data: gldv2/clean, size: 256, epochs: 10, batch_size: 512, worker_batch: 64, lr: 1e-4, weight_decay: 1e-4}
  medium:
    {data: gldv2/extended, size: 448, epochs: 40, stop_after: 29, batch_size: 160, worker_batch: 20, lr: 1e-4,
     weight_decay: 1e-4}
  large:
    {data: gldv2/extended, size: 448, stem_stride: 1, epochs: 15, batch_size: 128, worker_batch: 4, lr: 5e-5,
     weight_decay: 1e-4}
