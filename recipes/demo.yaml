description: "A few minutes on a laptop: EfficientNet-B0 on the shipped grocery photos"
model: {backbone: "timm:tf_efficientnet_b0.ns_jft_in1k"}
loss: {centre_init: embedding}
stages:
  head: {size: 160, train: [neck, head], cached_views: 1, epochs: 5, batch_size: 32, lr: 1e-3}
  tune: {size: 160, epochs: 1, batch_size: 32, lr: 1e-3, last_blocks: 5}
  all: {size: 160, epochs: 1, batch_size: 32, lr: 1e-3, last_blocks: 5, holdout: false}
