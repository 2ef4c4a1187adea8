"""Convolution, pooling and normalisation, in the implementation that suits each backend."""
