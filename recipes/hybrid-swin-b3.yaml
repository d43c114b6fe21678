base: _landmark
description: "Landmark 2021: Swin-B on EfficientNet-B3 features, ending at 896 px"
model:
  backbone: "timm:swin_base_patch4_window7_224.ms_in22k_ft_in1k"
  cnn: "timm:tf_efficientnet_b3.ns_jft_in1k"
  pooling: mean
  drop_path: 0.1
# The five steps. The second, grafting the CNN, happens as the `graft` stage opens.
stages:
  swin:  # assumed: all but the size
    {data: gldv2/clean, size: 224, epochs: 10, batch_size: 512, worker_batch: 64, lr: 1e-4}
  graft:  # assumed: data, batch, rate, warm-up and no decay
    {data: gldv2/clean, size: 448, cnn_level: 2, train: [cnn], epochs: 1, warmup_epochs: 0.1, batch_size: 160,
     worker_batch: 20, lr: 1e-4}
  joint:  # assumed: batch, rate, warm-up, no decay, and 30 of the published "30 to 40" epochs
    {data: gldv2/extended, size: 448, cnn_level: 2, epochs: 30, batch_size: 160, worker_batch: 20, lr: 1e-4}
  large:
    {data: gldv2/extended, size: 896, cnn_level: 3, epochs: 40, stop_after: 16, warmup_epochs: 0, batch_size: 96,
     worker_batch: 12, lr: 1e-4}
