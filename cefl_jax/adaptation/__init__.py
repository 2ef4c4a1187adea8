"""`cefl adapt`: time-limited unsupervised domain adaptation, with model selection."""

MIN_ADAPTATION_IMAGES = 200  # The minimum number of readable images for adaptation.
