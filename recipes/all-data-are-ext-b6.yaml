base: _landmark
description: "Landmark 2021: the 2020 third place's EfficientNet-B6, at 512 px"
model: {backbone: "timm:tf_efficientnet_b6.ns_jft_in1k", pooling: mean, neck: linear-silu}
loss: {scale: 80}
# assumed: a rise from 0 to 1e-3 through the first epoch, where the 2020 code holds 1e-4 and changes once an epoch
stage_defaults: {lr: 1e-3, sync_batch_norm: true, weight_decay: 0}  # assumed: no decay
stages:
  small: {data: gldv2, size: 256, epochs: 10, batch_size: 256, worker_batch: 64}
  medium: {data: gldv2/extended, new_head: true, size: 512, epochs: 40, stop_after: 36, batch_size: 176, worker_batch: 22}
