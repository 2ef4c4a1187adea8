import pickle
import shutil

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from topo_gait import InputError, read_walk
from topo_gait.data import video


@pytest.fixture
def frames(get_walk):
    return get_walk(0)[:12]


def save_video(path, frames):
    size = frames.shape[2], frames.shape[1]
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"mp4v"), 25, size)
    for frame in frames:
        writer.write(frame)
    writer.release()
    return path


def test_frames_are_read_in_natural_order_ignoring_system_files(tmp_path, frames, save_frames):
    directory = save_frames(tmp_path / "zoë walks", frames, "{}.PNG")
    (directory / "__MACOSX").mkdir()
    for name in ("Thumbs.db", ".DS_Store", "._1.png", "__MACOSX/1.png"):
        (directory / name).write_bytes(b"metadata")
    np.testing.assert_array_equal(read_walk(directory), frames)


@pytest.mark.parametrize("mode", ["L", "1", "P", "RGB", "RGBA", "LA", "I;16", "inverted"])
def test_every_image_mode_gives_same_masks(tmp_path, frames, save_frames, mode):
    masks = (frames > 127) * np.uint8(255)
    convert = ImageOps.invert if mode == "inverted" else lambda image: image.convert(mode)
    np.testing.assert_array_equal(read_walk(save_frames(tmp_path, masks, convert=convert)), masks)


def test_jpeg_frames_are_identified(tmp_path, get_walk, save_frames, recognizer):
    assert recognizer.identify(save_frames(tmp_path, get_walk(4, 1), "{}.jpg")).label == 4


@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
def test_walk_is_read_from_archive(tmp_path, frames, save_frames, archive_format):
    save_frames(tmp_path / "001/nm-01/090", frames)
    one_walk = shutil.make_archive(tmp_path / "single", archive_format, tmp_path / "001")
    np.testing.assert_array_equal(read_walk(one_walk), frames)
    save_frames(tmp_path / "001/nm-02/090", frames[::-1])
    two_walks = shutil.make_archive(tmp_path / "001", archive_format, tmp_path, "001")
    np.testing.assert_array_equal(read_walk(f"{two_walks}/001/nm-02/090"), frames[::-1])
    with pytest.raises(InputError, match=r"contains 2 walks; specify one, such as .*nm-01/090"):
        read_walk(two_walks)


@pytest.mark.parametrize("protocol", [3, 4, 5])
@pytest.mark.parametrize("convert", [np.array, np.asfortranarray, list, lambda x: x.astype(">f4")])
def test_walk_is_read_from_pickle(tmp_path, frames, protocol, convert):
    (tmp_path / "090.pkl").write_bytes(pickle.dumps(convert(frames), protocol))
    np.testing.assert_array_equal(read_walk(tmp_path), frames)


def test_reading_does_not_execute_code(tmp_path):
    class FileCreator:
        def __reduce__(self):
            return open, (str(tmp_path / "executed"), "w")

    (tmp_path / "code.pkl").write_bytes(pickle.dumps(FileCreator()))
    (tmp_path / "objects.pkl").write_bytes(pickle.dumps(np.array([None])))
    np.save(tmp_path / "code.npy", np.array([FileCreator()]))
    for name in ("code.pkl", "objects.pkl", "code.npy"):
        with pytest.raises(InputError, match=name):
            read_walk(tmp_path / name)
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize("name", ["7.png", "a.pkl", "a.npy", "a.zip", "a.tar.gz", "a.mp4"])
@pytest.mark.parametrize("content", [b"", b"not what the name says"])
def test_error_names_corrupt_file(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=name):
        read_walk(tmp_path)


def test_crops_of_varying_size_are_identified(tmp_path, get_walk, save_frames, recognizer):
    images = map(Image.fromarray, get_walk(4, 1))
    crops = [np.array(image.crop(image.getbbox())) for image in images]
    (tmp_path / "crops.pkl").write_bytes(pickle.dumps(crops))
    on_black = save_frames(tmp_path / "black", crops)
    on_white = save_frames(tmp_path / "white", [255 - crop for crop in crops])
    for walk in crops, tmp_path / "crops.pkl", on_black, on_white:
        assert recognizer.identify(walk).label == 4


def test_corrupt_frame_is_skipped(tmp_path, frames, save_frames):
    (save_frames(tmp_path, frames) / "1.png").write_bytes(b"")
    np.testing.assert_array_equal(read_walk(tmp_path), frames[1:])


def test_palette_part_labels_are_foreground(tmp_path, frames, save_frames):
    def add_palette(image):
        image.putpalette([0, 0, 0, 0, 0, 85, 128, 0, 0, 0, 51, 0, 255, 85, 0])
        return image

    labels = (frames > 127) * (1 + np.arange(86, dtype=np.uint8) // 22)[:, None]
    masks = read_walk(save_frames(tmp_path, labels, convert=add_palette))
    np.testing.assert_array_equal(masks > 127, frames > 127)


def test_mask_video_is_read_up_to_frame_limit(tmp_path, get_walk, recognizer, monkeypatch):
    path = save_video(tmp_path / "masks.mp4", np.repeat(get_walk(5, 1)[..., None], 3, axis=-1))
    assert recognizer.identify(path).label == 5
    monkeypatch.setattr(video, "MAX_FRAMES", 20)
    with pytest.raises(InputError, match="over 20 frames"):
        read_walk(path)


@pytest.mark.parametrize("letterbox", [0, 300])
def test_background_subtraction_handles_noise_and_shadow(tmp_path, get_walk, recognizer, letterbox):
    alpha = get_walk(6, 1, height=140, strides=3)[..., None] / np.float32(255)
    rng = np.random.default_rng(0)
    background = cv2.resize(rng.uniform(110, 200, (6, 20, 3)), alpha.shape[2:0:-1])
    shadow = 1 - 0.3 * np.roll(alpha, 25, axis=2)
    noise = rng.normal(0, 2, alpha.shape)
    footage = alpha * [90, 30, 20] + (1 - alpha) * background * shadow + noise
    footage = np.pad(footage.astype(np.uint8), [(0, 0), (0, 2 * letterbox), (0, 0), (0, 0)])
    masks = read_walk(save_video(tmp_path / "street.mp4", footage))[:, : alpha.shape[1]] > 127
    expected = alpha[..., 0] > 0.5
    iou = (masks & expected).sum() / (masks | expected).sum()
    assert iou > 0.85
    assert recognizer.predict([masks]).tolist() == [6]
