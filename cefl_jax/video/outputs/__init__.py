"""Files made from tracks: crops, rendered videos and gait silhouettes."""
