"""The paper's method: a silhouette volume's cell complex, persistence barcodes and signature."""
