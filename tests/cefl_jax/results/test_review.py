import io
import json
import shutil
import urllib.parse
import urllib.request

import numpy as np
import pytest
from PIL import Image

import cefl_jax
from cefl_jax import InputError
from cefl_jax.linking import Links
from cefl_jax.results.review.editor import Editor
from cefl_jax.results.review.link_queue import Answer, LinkQueue
from cefl_jax.results.review.server import create_app
from reid_core.video import Footage, open_video_writer

# The rows of `result_directory`: gate 2 and =hall 007 are alone; gate 1 and =hall 1 are person 3.
TOKEN = "secret"


class ReviewClient:
    def __init__(self, result, footage=()):
        self.result = result
        self.http = create_app(Editor(result), TOKEN, footage).test_client()
        self.revision = 0

    def get(self, path, **parameters):
        return self.http.get(f"/{TOKEN}/{path}", query_string=parameters)

    def read_view(self, view, **parameters):
        document = self.get(f"api/{view}", **parameters).json
        self.revision = document["revision"]
        return document

    def post(self, action, status=200, **fields):
        response = self.http.post(
            f"/{TOKEN}/api/{action}", json={"revision": self.revision} | fields
        )
        assert response.status_code == status, response.text
        self.read_view("links")
        return response.json

    def read_people(self):
        return [track.person for track in self.result.read_tracks()]


@pytest.fixture
def client(result_directory, write_links):
    write_links(result_directory, {(2, 3): 0.7, (0, 1): 0.5, (1, 2): 0.1})
    boxes_path = result_directory.get_boxes_path("gate")
    boxes_path.parent.mkdir()
    rows = [(frame, 2) for frame in range(1, 21)] + [(frame, 1) for frame in range(30, 41)]
    boxes_path.write_text("".join(f"{x},{y},{x},4,20,60,1,-1,-1,-1\n" for x, y in rows))
    return ReviewClient(result_directory)


def read_files(directory):
    paths = [*directory.glob("*.csv"), *directory.glob("tracks/*")]
    return {path: path.read_bytes() for path in paths}


def test_answers_are_saved_at_once_and_undone_in_order(client):
    original_files = read_files(client.result.path)
    asked_pairs = []
    for is_same in False, True, False:
        first, second = (track["index"] for track in client.read_view("links")["tracks"])
        asked_pairs.append((first, second))
        client.post("answer", first=first, second=second, is_same=is_same)
    assert asked_pairs == [(2, 3), (0, 1), (1, 2)]
    assert client.read_people() == ["1", "1", "4", "3"]
    assert ReviewClient(client.result).read_view("links")["open_count"] == 0
    for _ in asked_pairs:
        client.post("undo")
    assert read_files(client.result.path) == original_files
    assert client.read_view("links")["open_count"] == 3
    assert "nothing to undo" in client.post("undo", 400)["error"]


def test_merge_keeps_the_name_and_rejects_two_names(client):
    client.post("assign", tracks=[1], person="Ana")
    client.post("answer", first=0, second=1, is_same=True)
    client.post("assign", tracks=[2, 3], person="Bo")
    assert (
        "both have a name" in client.post("answer", 400, first=1, second=2, is_same=True)["error"]
    )
    client.post("assign", tracks=[2], person=" ANA ")
    client.post("assign", tracks=[3], person="-1")
    client.post("assign", tracks=[0], person=None)
    assert client.read_people() == ["4", "Ana", "Ana", "-1"]


def test_spreadsheet_edit_and_layout_are_kept(client):
    client.post("assign", tracks=[2, 3], person="Bo")
    path = client.result.path / "people.csv"
    path.write_text(
        'Monday\nTrack;Camera;Person;Notes\n1;gate;Cy;"tall;\nred"\n7;=hall;2\n1;=hall;Bo;x'
    )
    assert "changed elsewhere" in client.post("assign", 409, tracks=[1], person="Di")["error"]
    client.post("undo")
    client.post("assign", tracks=[0, 1], person="=José;")
    assert client.read_people() == ["=José;", "=José;", "Cy", "3"]
    assert path.read_text("utf-8") == (
        '\ufeffMonday\nTrack;Camera;Person;Notes\n1;gate;Cy;"tall;\nred"\n7;=hall;"\'=José;";\n'
        '1;=hall;3;x\n2;gate;"\'=José;";\n'
    )


def test_cut_moves_crops_and_boxes_and_is_undone(client):
    result = client.result
    original_files = read_files(result.path)
    assert "above 2 and at most 19" in client.post("cut", 400, track=0, frame=20)["error"]
    client.post("cut", track=0, frame=11)
    assert [track[:7] for track in result.read_tracks()[:2]] == [
        ("gate", "2", 1, 10, 0.1, 1.0, "1"),
        ("gate", "3", 11, 20, 1.1, 2.0, "4"),
    ]
    assert result.read_boxes("gate")[:, 1].tolist() == [2] * 10 + [3] * 10 + [1] * 11
    assert [x.sighting.frame for x in result.read_records() if x.identity == "4"] == [19]
    assert client.get("api/scene/11", camera="gate").json["boxes"][0]["person"] == "4"
    client.post("undo")
    assert read_files(result.path) == original_files


def test_forget_reaches_a_running_review(client):
    client.post("answer", first=0, second=1, is_same=False)
    client.post("cut", track=0, frame=11)
    (crop,) = client.read_view("person", person="1")["tracks"][0]["crops"]
    assert client.get(f"crop/{crop['hash']}").status_code == 200
    cefl_jax.forget(client.result.path, 1)
    assert client.get(f"crop/{crop['hash']}").status_code == 404
    assert client.result.get_crop_path("gate", 2, 19).exists()
    stored = json.loads((client.result.path / "corrections.json").read_text())
    assert stored["answers"] == stored["cuts"] == []
    assert "forgotten" in client.get("frame/1", camera="gate").json["error"]
    client.read_view("links")
    assert "forgotten" in client.post("undo", 400)["error"]
    client.post("undo")
    assert client.read_people() == ["4", "2", "3", "3"]


@pytest.mark.parametrize(
    ("action", "fields", "message"),
    [
        ("assign", {"tracks": [-1], "person": "Ana"}, r"integers in [0, 4)"),
        ("assign", {"tracks": [0], "person": "A\0"}, "control character"),
        ("answer", {"first": 0, "second": "1", "is_same": True}, "second must be of type int"),
    ],
)
def test_invalid_change_is_rejected(client, action, fields, message):
    assert message in client.post(action, 400, **fields)["error"]
    assert not client.result.is_corrected()


def test_drawn_shapes_join_those_written_by_hand(client):
    path = client.result.path / "zones.json"
    door = {"door": [[0, 0], [9, 9]]}
    path.write_text(json.dumps({"format": 1, "cameras": {"Gate": {"lines": door}}}))
    shape = {"camera": "gate", "kind": "zones", "name": "till"}
    client.post("shape", 400, points=[[0, 0]], **shape)
    client.post("shape", points=[[0, 0], [9, 0], [9, 9]], **shape)
    assert [x["name"] for x in client.read_view("zones")["shapes"]] == ["till", "door"]
    client.post("undo")
    assert json.loads(path.read_text())["cameras"] == {"Gate": {"lines": door, "zones": {}}}


def test_users_file_of_the_same_name_is_not_overwritten(client):
    path = client.result.path / "corrections.json"
    path.write_text("notes")
    client.read_view("links")
    client.post("assign", tracks=[2], person="Ana")
    client.post("answer", 400, first=0, second=1, is_same=True)
    assert (path.read_text(), client.read_people()) == ("notes", ["1", "2", "Ana", "3"])


def test_requests_need_the_token_and_a_loopback_host(client):
    for path in "/", "/wrong/api/links", "/static/main.js", "/s%C3%A9cret/":
        assert client.http.get(path).status_code == 403
    assert client.http.get(f"/{TOKEN}/", headers={"Host": "example.test"}).status_code == 400
    assert client.http.post(f"/{TOKEN}/api/undo", data='{"revision": 0}').status_code == 415
    with client.get("") as page:
        assert page.headers["Content-Security-Policy"].startswith("default-src 'self'")
        assert page.headers["Cache-Control"] == "no-store"


def test_only_unchanged_crops_and_own_cameras_are_served(client):
    crops = client.read_view("person", person="1")["tracks"][0]["crops"]
    shutil.copy(*(client.result.get_crop_path("gate", 2, frame) for frame in (19, 2)))
    assert [client.get(f"crop/{crop['hash']}").status_code for crop in crops] == [404, 200]
    assert client.get("static/../server.py").status_code == 404
    assert client.get("api/scene/1", camera="../people").status_code == 400


def test_frames_are_exact_in_any_order(client, tmp_path):
    path = tmp_path / "gate.mp4"
    with open_video_writer(path, (32, 48)) as write_frame:
        for index in range(300):
            write_frame(np.full((32, 48, 3), index * 37 % 200, np.uint8), index / 25)
    expected = [frame.rgb().mean() for frame in Footage(path).frames()]
    client = ReviewClient(client.result, path)
    for number in 280, 281, 3, 3, 150, 300, 1:
        image = Image.open(io.BytesIO(client.get(f"frame/{number}", camera="gate").data))
        assert np.mean(image) == pytest.approx(expected[number - 1], abs=2)
    assert client.get("frame/301", camera="gate").status_code == 400
    with pytest.raises(InputError, match="named after a camera"):
        ReviewClient(client.result, path.rename(tmp_path / "yard.mp4"))


def test_server_listens_on_loopback_and_regenerates_the_report(result_directory):
    with cefl_jax.review(result_directory.path) as server:
        address = urllib.parse.urlsplit(server.url)
        assert address.hostname == "127.0.0.1"
        with pytest.raises(InputError, match="Cannot listen"):
            cefl_jax.review(result_directory.path, port=address.port)
        body = json.dumps({"revision": 0, "tracks": [0], "person": "Ana"}).encode()
        request = urllib.request.Request(
            f"{server.url}api/assign", body, {"Content-Type": "application/json"}
        )
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()
    assert "Ana" in (result_directory.path / "report.html").read_text()


def test_queue_ranks_by_expected_gain_and_omits_decided_links():
    pairs = np.array([[0, 1], [2, 3], [1, 2], [4, 5], [0, 3], [0, 4]])
    labels = np.array([0, 0, 1, 2, 3, 4])
    links = Links(pairs, np.array([0.9, 0.5, 0.3, 0.4, 0.2, 0.5]))
    queue = LinkQueue(links, labels, np.array([5, 5, 10, 10, 1, 1]), np.array([[1, 4]]))
    assert queue.rank_links(labels, []).tolist() == [1, 2, 4, 0, 3]
    merged_labels = np.array([0, 0, 1, 1, 3, 4])
    assert queue.rank_links(merged_labels, [Answer(2, 3, True)]).tolist() == [2, 0, 3]
    answers = [Answer(2, 3, True), Answer(1, 2, False), Answer(0, 1, True)]
    assert queue.rank_links(merged_labels, answers).tolist() == [3]


def test_split_cuts_the_weakest_unconfirmed_link():
    links = Links(np.array([[0, 1], [1, 2], [2, 3], [3, 4]]), np.array([0.9, 0.6, 0.7, 0.9]))
    queue = LinkQueue(links, np.zeros(5, int), np.ones(5), np.empty((0, 2), int))
    assert queue.split_tracks(range(5), 0, 4, []) == [0, 1]
    assert queue.split_tracks(range(5), 0, 4, [Answer(1, 2, True)]) == [3, 4]
