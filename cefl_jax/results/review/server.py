"""The review page's web server, which only this machine's holder of a random token can use."""

import hashlib
import io
import secrets
import socket
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flask
from werkzeug.serving import BaseWSGIServer, WSGIRequestHandler, make_server

from cefl_jax.data.discovery.crop_sources import Source, Sources
from cefl_jax.data.result_directory import ResultDirectory
from cefl_jax.results.review import views
from cefl_jax.results.review.editor import Editor, StaleRevisionError
from cefl_jax.results.review.scenes import open_frame_readers
from cefl_jax.results.review.snapshot import Snapshot
from cefl_jax.results.review.views import Document
from cefl_jax.results.review.zone_editing import Shape
from cefl_jax.results.writer import regenerate_report
from reid_core import images
from reid_core.errors import InputError, require

_ADDRESS = "127.0.0.1"
_MAX_REQUEST_BYTES = 1 << 22
_MAX_CROP_SIZE = (192, 384)  # Width and height in pixels, as sent to the page.
_RESPONSE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",  # Otherwise crops would outlive `cefl forget` on the disk.
}


class _QuietRequestHandler(WSGIRequestHandler):
    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        """Logs nothing, because each URL holds the token."""


class ReviewServer:
    """A review page that is being served. Use it as a context manager, or call `close`.

    Attributes:
        url: The page's address, with its token.
    """

    def __init__(self, editor: Editor, server: BaseWSGIServer, token: str) -> None:
        self.url = f"http://{_ADDRESS}:{server.port}/{token}/"
        self._editor = editor
        self._server = server
        self._thread = threading.Thread(target=server.serve_forever, daemon=True)
        self._thread.start()

    def __enter__(self) -> "ReviewServer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def wait(self) -> None:
        """Blocks until the server is closed."""
        while self._thread.is_alive():
            self._thread.join(timeout=1)  # On Windows, Ctrl+C cannot interrupt an endless join.

    def close(self) -> None:
        """Stops the server, and regenerates `report.html` if the tables have changed."""
        self._server.shutdown()
        self._thread.join()
        with self._editor.mutex:
            if self._editor.revision:
                with self._editor.result.acquire_lock():
                    regenerate_report(self._editor.result)


def review(directory: Source, *, footage: Sources = (), port: int = 0) -> ReviewServer:
    """Serves a page on which to correct a result directory, in a background thread.

    Args:
        directory: From `track` or `people`.
        footage: The cameras' footage, if it is no longer where `track` read it.
        port: On the loopback address. By default, any free one.

    Returns:
        The server. Open its `url` in a browser, and `close()` it to regenerate the report.
    """
    require(0 <= port < 1 << 16, f"port must be from 0 to 65535, got {port!r}.")
    editor = Editor(ResultDirectory(directory))
    token = secrets.token_urlsafe()
    app = create_app(editor, token, footage)
    try:
        listener = socket.create_server((_ADDRESS, port))
    except OSError as error:
        raise InputError(f"Cannot listen on port {port}: {error.strerror}.") from error
    with listener:  # The server duplicates it. Binding by itself, it would exit on an error.
        server = make_server(
            _ADDRESS, port, app, True, request_handler=_QuietRequestHandler, fd=listener.fileno()
        )
    return ReviewServer(editor, server, token)


def create_app(editor: Editor, token: str, footage: Sources = ()) -> flask.Flask:
    """Returns the application, whose every URL starts with `token`.

    The token is in the path because a browser sends a cookie to every port of a host.
    """
    readers = open_frame_readers(editor.result, footage)
    app = flask.Flask(__name__, static_url_path=f"/{token}/static")
    app.config.update(TRUSTED_HOSTS=[_ADDRESS, "localhost"], MAX_CONTENT_LENGTH=_MAX_REQUEST_BYTES)
    routes = flask.Blueprint("review", __name__, url_prefix=f"/{token}")
    request = flask.request

    @app.before_request
    def check_token() -> None:
        if not secrets.compare_digest(request.path.split("/")[1].encode(), token.encode()):
            flask.abort(403, "Open the full address that cefl review printed.")

    @app.after_request
    def add_headers(response: flask.Response) -> flask.Response:
        response.headers.update(_RESPONSE_HEADERS)
        return response

    @app.errorhandler(InputError)
    def report_error(error: InputError) -> tuple[Document, int]:
        return {"error": str(error)}, 409 if isinstance(error, StaleRevisionError) else 400

    def render_view(describe: Callable[[Snapshot], Document]) -> Document:
        with editor.mutex:
            document = describe(editor.get_snapshot())
            return document | {
                "revision": editor.revision,
                "can_undo": editor.can_undo,
                "title": editor.result.path.name,
                "cameras": editor.result.list_cameras() if editor.result.is_from_footage() else [],
            }

    def apply_change(change: Callable[[], str]) -> Document:
        with editor.mutex, editor.begin_change(_get_field("revision", int)):
            return {"result": change()}

    @routes.get("/")
    def get_page() -> flask.Response:
        return app.send_static_file("index.html")

    @routes.get("/api/links")
    def get_link() -> Document:
        return render_view(lambda x: views.describe_link(x, request.args.get("skip", 0, int)))

    @routes.get("/api/people")
    def get_people() -> Document:
        query = request.args.get("query", "")
        return render_view(lambda x: views.describe_people(x, query, _get_page_number()))

    @routes.get("/api/person")
    def get_person() -> Document:
        person = request.args["person"]
        return render_view(lambda x: views.describe_person(x, person, _get_page_number()))

    @routes.get("/api/zones")
    def get_zones() -> Document:
        return render_view(lambda x: views.describe_zones(x, request.args.get("camera")))

    @routes.get("/api/scene/<int:frame>")
    def get_scene(frame: int) -> Document:
        camera = request.args["camera"]
        with editor.mutex:
            return views.describe_scene(editor.get_snapshot(), readers, camera, frame)

    @routes.get("/frame/<int(min=1):frame>")
    def get_frame(frame: int) -> flask.Response:
        camera = request.args["camera"]
        with editor.mutex:
            notice = views.explain_missing_image(editor.get_snapshot(), readers, camera)
        require(not notice, notice)
        return flask.Response(readers[camera].read_jpeg(frame), mimetype="image/jpeg")

    @routes.get("/crop/<sha256>")
    def get_crop(sha256: str) -> flask.Response:
        with editor.mutex:
            path = editor.get_snapshot().paths_by_hash.get(sha256)
        content = Path(path).read_bytes() if path and Path(path).is_file() else b""
        if not content or hashlib.sha256(content).hexdigest() != sha256:
            flask.abort(404)
        image = images.decode_image(content)
        image.thumbnail(_MAX_CROP_SIZE)
        buffer = io.BytesIO()
        image.save(buffer, "JPEG", quality=90)
        return flask.Response(buffer.getvalue(), mimetype="image/jpeg")

    @routes.post("/api/answer")
    def post_answer() -> Document:
        pair = _get_field("first", int), _get_field("second", int)
        return apply_change(lambda: editor.answer_link(*pair, _get_field("is_same", bool)))

    @routes.post("/api/assign")
    def post_assignment() -> Document:
        person = _get_field("person", str, type(None))
        return apply_change(lambda: editor.assign_tracks(_get_field("tracks", list), person))

    @routes.post("/api/cut")
    def post_cut() -> Document:
        index = _get_field("track", int)
        return apply_change(lambda: editor.cut_track(index, _get_field("frame", int)))

    @routes.post("/api/shape")
    def post_shape() -> Document:
        camera, kind, name = (_get_field(key, str) for key in ("camera", "kind", "name"))
        shape = Shape(camera, kind, name, _get_field("points", list, type(None)))
        return apply_change(lambda: editor.save_shape(shape))

    @routes.post("/api/undo")
    def post_undo() -> Document:
        return apply_change(editor.undo_change)

    app.register_blueprint(routes)
    return app


def _get_page_number() -> int:
    return flask.request.args.get("page", 0, int)


def _get_field(name: str, *types: type) -> Any:
    """Returns a field of the request's JSON object, which must have one of the `types`."""
    body = flask.request.get_json()
    value = body.get(name) if isinstance(body, dict) else None
    require(type(value) in types, f"{name} must be of type {types[0].__name__}, got {value!r}.")
    return value
