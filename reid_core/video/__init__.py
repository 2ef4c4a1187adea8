"""Video decoding and encoding. Requires the `video` extra."""

import importlib.util

from reid_core.errors import require

require(
    all(map(importlib.util.find_spec, ("av", "cv2"))),
    "Video needs PyAV and OpenCV: pip install '.[video]'",
)

from reid_core.video.footage import Footage, FootageSources, open_footage  # noqa: E402
from reid_core.video.frame import Frame  # noqa: E402
from reid_core.video.writer import open_video_writer  # noqa: E402

__all__ = ["Footage", "FootageSources", "Frame", "open_footage", "open_video_writer"]
