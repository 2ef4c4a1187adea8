"""Translates JAX functions to ONNX graphs, for exports and for inference in onnxruntime."""
