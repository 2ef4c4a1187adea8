"""Cross-view gait recognition: contour features, and the view-invariant metric fitted on them."""
