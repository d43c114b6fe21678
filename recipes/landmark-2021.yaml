description: "The Google Landmark Retrieval 2021 winner: eight models, 4096-d, re-ranked softly"
combine: concat  # assumed, with equal weights
members:
  dolg-b5: {}
  dolg-b6: {}
  dolg-b7: {}
  hybrid-swin-b3: {}
  hybrid-swin-b5: {}
  hybrid-swin-b6: {}
  all-data-are-ext-b6: {}
  bestfitting-b5: {}
search:
  rerank: soft
  train_subset: clean  # assumed
