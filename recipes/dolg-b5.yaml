base: dolg-b6  # assumed: the small and medium stages of dolg-b7
description: "Landmark 2021: DOLG on EfficientNet-B5, ending at 768 px"
model: {backbone: "timm:tf_efficientnet_b5.ns_jft_in1k", dilations: [6, 12, 18]}
stages:
  large: {lr: 5e-5, weight_decay: 0}
