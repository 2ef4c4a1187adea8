import numpy as np

from cefl_jax.video import boxes, synthetic
from reid_core.video import Footage


def test_ground_truth_matches_footage_and_detections(tmp_path):
    gate, hall = synthetic.write(tmp_path, fps=5)
    assert list(gate.people.values()) == [1, 2, 3, 4, 1]
    assert set(hall.people.values()) == set(range(1, synthetic.PERSON_COUNT + 1))
    for camera in gate, hall:
        frames = np.array([frame.grey() for frame in Footage(camera.video).frames()], int)
        changed = (np.abs(frames - np.median(frames[::7], axis=0)) > 25).sum(1) > 8
        detections = np.loadtxt(camera.detections, delimiter=",")
        visible = camera.rows[camera.rows[:, 6] == 1]
        assert all(
            changed[int(n) - 1, int(x) : int(x + w)].any() for n, _, x, _, w, _, _ in visible
        )
        ious = boxes.compute_iou(visible[:, None, 2:6], detections[:, 2:6])
        is_detected = (ious * (visible[:, :1] == detections[:, 0])).max(1) > 0.7
        assert is_detected.mean() > 0.9 and ious.max() < 1
        assert set(camera.rows[:, 1]) == set(camera.people) and camera.rows[:, 6].min() < 0.3
