"""Finding, reading and generating walks (silhouette sequences)."""
