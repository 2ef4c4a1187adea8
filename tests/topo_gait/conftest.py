from functools import cache

import numpy as np
import pytest
from PIL import Image

from topo_gait import Recognizer, generate_walk


@pytest.fixture(scope="session")
def get_walk():
    """A cached `generate_walk`. The arrays are shared, so tests must copy before modifying them."""
    return cache(generate_walk)


@pytest.fixture(scope="session")
def get_short_walk(get_walk):
    """Returns small walks of two 12-frame strides, which are fast to process."""
    return lambda person, view, take=0: get_walk(
        person, take, view=view, frames_a_stride=12, height=56
    )


@pytest.fixture(scope="session")
def recognizer(get_walk):
    """A gallery of people 0 to 9, with one walk each."""
    return Recognizer().fit([get_walk(person) for person in range(10)], range(10))


@pytest.fixture(scope="session")
def save_frames():
    def write_images(directory, frames, filename="{}.png", convert=lambda image: image):
        directory.mkdir(parents=True, exist_ok=True)
        for number, frame in enumerate(frames, start=1):
            convert(Image.fromarray(frame)).save(directory / filename.format(number))
        return directory

    return write_images


@pytest.fixture(scope="session")
def save_walks():
    def write_arrays(root, frames_by_path):
        for path, frames in frames_by_path.items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            np.save(root / path, frames)

    return write_arrays
