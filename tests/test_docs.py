import doctest
import importlib
import re
import runpy
from pathlib import Path

import pytest

import cefl_jax
from cefl_jax.data import synthetic
from cefl_jax.models import architecture

ROOT = Path(__file__).parents[1]
SOURCES = [path for name in ("cefl_jax", "reid_core") for path in (ROOT / name).rglob("*.py")]
MODULES_WITH_DOCTESTS = sorted(
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in SOURCES
    if b">>> " in path.read_bytes()
)


def test_api_reference_is_up_to_date():
    script = runpy.run_path(str(ROOT / "docs/build_api.py"))
    is_current = script["OUTPUT_PATH"].read_text(encoding="utf-8") == script["render_reference"]()
    assert is_current, "Run python docs/build_api.py"


@pytest.mark.parametrize("name", MODULES_WITH_DOCTESTS)
def test_doctests_pass(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cefl_jax.Model.random(cefl_jax.Architecture("resnet_tiny", 64, 32)).save("model")
    synthetic.write(synthetic.generate(people=4), "data")
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert attempted and not failed


def test_relative_links_resolve():
    def list_anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    broken = []
    for page in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/**/*.md")]:
        for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {path}#{anchor}")
    assert not broken


@pytest.mark.long
def test_extension_guide_examples_train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/guides/extending.md").read_text(encoding="utf-8")
    namespace = {"__name__": __name__}
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(block, namespace)
    config = namespace["get_config"]()
    cefl_jax.plug_in(config, small=namespace["Small"](), layered=namespace["Layered"]())
    cefl_jax.plug_in(
        config, views=namespace["TwoViews"](), classify=namespace["ClassifyCamera"](weight=0.1)
    )
    config.extra_losses = ("classify",)
    metrics = cefl_jax.run(config, "run")
    assert metrics["final"]["mean_ap"] > metrics["initial"]["mean_ap"]
    del architecture.BACKBONES["small"]
