base: universal-2022
description: "The same order of training on CLIP ViT-L/14"
model: {backbone: "open_clip:ViT-L-14/laion400m_e32"}  # assumed: which LAION-400M checkpoint
