# Where the write-up and its scripts differ, this follows the write-up. The scripts ran on 4 GPUs.
description: "The Google Universal Image Embedding 2022 winner: CLIP ViT-H/14 to 64-d"
model: {backbone: "open_clip:ViT-H-14/laion2b_s32b_b79k", pooling: token, dropout: 0.2, neck: linear, dim: 64}
loss: {kind: arcface, scale: 30, margin: 0.5, min_margin: null, sub_centers: 1}
search: {rerank: none}
stage_defaults:
  {optimizer: sgd, momentum: 0.9, weight_decay: 1.5e-4, schedule: step, lr: 0.02, backbone_lr_ratio: 0.1}
stages:
  head-224:
    <<: &fast {batch_size: 1024, worker_batch: 256, cached_views: 2}  # assumed: the number of views
    data: &mixed [gldv2, shopee, met, alibaba, hm, gpr1200, deepfashion]
    train: [neck, head]
    epochs: 6
    drop_epochs: [2, 4]
  backbone-224:
    <<: &slow {batch_size: 128, worker_batch: 32, train: [backbone]}
    data: *mixed
    lr: 2.5e-3  # assumed: the head's 0.02, scaled to this batch
    epochs: 3
    drop_epochs: [1]
  centres-224: {<<: *fast, data: products10k, train: [head], epochs: 6, drop_epochs: [2, 4]}
  products-224: {<<: *slow, data: products10k, lr: 2.5e-3, epochs: 3, drop_epochs: [1]}

  # The same again at each larger size, with half the rates and half the epochs (rounded up).
  head-280: &head {<<: *fast, size: 280, data: *mixed, train: [neck, head], lr: 0.01, epochs: 3, drop_epochs: [1, 2]}
  backbone-280: &backbone {<<: *slow, size: 280, data: *mixed, lr: 1.25e-3, epochs: 2, drop_epochs: [1]}
  centres-280: &centres {<<: *head, data: products10k, train: [head]}
  products-280: &products {<<: *backbone, data: products10k}

  head-290: {<<: *head, size: 290, patch_stride: 12}
  backbone-290: {<<: *backbone, size: 290, patch_stride: 12}
  centres-290: {<<: *centres, size: 290, patch_stride: 12}
  products-290: {<<: *products, size: 290, patch_stride: 12}
