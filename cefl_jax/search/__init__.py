"""Search by image: the gallery, and person detection in query frames."""
