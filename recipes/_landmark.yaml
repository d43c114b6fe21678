# What the members of the Google Landmark Retrieval 2021 winner share. Each batch_size is the published batch of one GPU
# (worker_batch) x its GPUs (most often 8) x accumulation. "assumed" marks what no source gives.
model: {neck: linear-bn-prelu, dim: 512}
loss: {kind: arcface, scale: 45, margin: 0.5, min_margin: 0.05, sub_centers: 3}
validation: {photos: 0, classes: 0, log_benchmark: true}
search:
  rerank: soft
  train_subset: clean  # assumed
stage_defaults:
  optimizer: adam
  schedule: cosine  # assumed: by step, from lr as its peak down to 0, and cut short by stop_after
  warmup_epochs: 1  # assumed: linear
