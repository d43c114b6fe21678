description: "The Landmark 2021 ensemble at laptop size: landmark-small with hybrid-small"
members:
  landmark-small: {}
  hybrid-small: {}
