"""scikit-learn transformers from walks to topological features."""
