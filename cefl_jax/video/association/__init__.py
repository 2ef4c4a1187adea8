"""Data association: from one camera's detections to its tracks."""
