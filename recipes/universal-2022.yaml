# Where the write-up and its scripts differ, this follows the write-up. The scripts ran on 4 GPUs.
description: "The Google Universal Image Embedding 2022 winner: CLIP ViT-H/14 to 64-d"
model: {backbone: "open_clip:ViT-H-14/laion2b_s32b_b79k", pooling: token, dropout: 0.2, neck: linear, dim: 64}
loss: {kind: arcface, scale: 30, margin: 0.5, min_margin: null, sub_centers: 1}
search: {rerank: none}
stage_defaults:
  optimizer: sgd
  momentum: 0.9  # assumed: the value
  weight_decay: 1.5e-4
  schedule: step
  backbone_lr_ratio: 0.1
# At each size: the head on a frozen backbone, the backbone under that frozen head, and both again on Products-10k.
# The scripts split Products-10k's head in two stages, and at 280 and 290 train everything at once on the mix.
stages:
  head-224: &head
    data: &mixed [gldv2, shopee, met, alibaba, hm, gpr1200, deepfashion]
    train: [neck, head]
    cached_views: 2  # assumed: the number
    batch_size: 1024
    worker_batch: 256
    lr: 0.02
    epochs: 6
    drop_epochs: [2, 4]
  backbone-224: &backbone
    data: *mixed
    train: [backbone]
    batch_size: 128
    worker_batch: 32
    lr: 2.5e-3  # assumed: the head's rate scaled to this batch. A tenth of it is the scripts' 2.5e-4
    epochs: 3
    drop_epochs: [1]
  products-head-224: {<<: *head, data: products10k}
  products-224: {<<: *backbone, data: products10k}

  # Half the rates and half the epochs. assumed: rounding up, and when the rate drops
  head-280: &larger-head {<<: *head, size: 280, lr: 0.01, epochs: 3, drop_epochs: [1, 2]}
  backbone-280: &larger-backbone {<<: *backbone, size: 280, lr: 1.25e-3, epochs: 2}
  products-head-280: {<<: *larger-head, data: products10k}
  products-280: {<<: *larger-backbone, data: products10k}

  head-290: {<<: *larger-head, size: 290, patch_stride: 12}
  backbone-290: {<<: *larger-backbone, size: 290, patch_stride: 12}
  products-head-290: {<<: *larger-head, data: products10k, size: 290, patch_stride: 12}
  products-290: {<<: *larger-backbone, data: products10k, size: 290, patch_stride: 12}
