"""Generates api.md from the docstrings of the public names: python docs/build_api.py"""

import ast
import importlib
import inspect
import itertools
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import cefl_jax
import topo_gait
from cefl_jax import config
from cefl_jax.experiments.registry import BUILTIN_COMPONENTS

OUTPUT_PATH = Path(__file__).parent / "api.md"
NAMES_BY_MODULE = {
    "cefl_jax.data.augment": "augment",
    "cefl_jax.data.loading": "Pixels",
    "cefl_jax.data.samplers": "shuffled balanced paired",
    "cefl_jax.data.synthetic": "generate write",
    "cefl_jax.data.tfds": "prepare",
    "cefl_jax.losses.cefl": "global_loss erased_loss joint_loss",
    "cefl_jax.losses.mining": "mine_negatives squared_distances",
    "cefl_jax.losses.supervised": "identity_loss batch_hard_triplet_loss",
    "cefl_jax.memory": "Bank init update",
    "cefl_jax.models.stage": "Stage",
    "cefl_jax.models.heads": "unit sample_erasing_mask",
    "cefl_jax.models.layers": "Training Conv Linear BatchNorm InstanceNorm LayerNorm",
    "cefl_jax.parallel": "gather mean from_lead_host",
    "cefl_jax.retrieval.clustering": "cluster",
    "cefl_jax.retrieval.features": "normalise centre_by_camera sums_by_label",
    "cefl_jax.retrieval.neighbours": "top_k",
    "cefl_jax.runtime": "prepare_process use_cores_as_devices",
    "cefl_jax.sharding": "Share",
    "cefl_jax.training.learner": "State",
    "cefl_jax.training.loop": "Trained",
    "cefl_jax.training.trainer": "Progress Collapse",
    "reid_core.log": "show",
}
INTRODUCTION = """# API reference

`python docs/build_api.py` generates this page from the docstrings. Names that are not here, or on
another page of the manual, may change. [Extending](guides/extending.md) shows the classes in
use.

[Settings](#settings) · [cefl_jax](#cefl_jax) · [Building blocks](#building-blocks) ·
[topo_gait](#topo_gait)"""
# Google-style docstring sections. Each entry of the first kind is `name: description`.
NAMED_SECTIONS = ("Args", "Attributes", "Raises")
TEXT_SECTIONS = ("Returns", "Yields", "Reference", "References", "Note", "Example", "Examples")
SECTION = re.compile(rf"^({'|'.join(NAMED_SECTIONS + TEXT_SECTIONS)}):\n((?: +.*\n|\n)+)", re.M)


def render_reference() -> str:
    """Returns the whole page as Markdown."""
    blocks = [INTRODUCTION, "## Settings", *render_settings()]
    blocks += ["## cefl_jax", *render_package(cefl_jax), "## Building blocks"]
    for module_name, names in NAMES_BY_MODULE.items():
        blocks.append(f"### `{module_name}`")
        for name in names.split():
            blocks += render_entry(importlib.import_module(module_name), name, "####")
    return "\n\n".join([*blocks, "## topo_gait", *render_package(topo_gait)]) + "\n"


def render_settings() -> Iterator[str]:
    yield "Set one as `config.train.epochs = 30`, or as `--config.train.epochs=30`."
    shared_sections = {
        name: type(value)
        for name, value in vars(config.Experiment()).items()
        if isinstance(value, config.Settings)
    }
    rows = ["| Setting | Default | Meaning |", "| --- | --- | --- |"]
    for section, settings_class in (
        {"": config.Experiment} | shared_sections | BUILTIN_COMPONENTS
    ).items():
        defaults = vars(settings_class())
        for name, _, meaning in iter_fields(parse_definition(settings_class)):
            if name in defaults and name not in (*shared_sections, "parts", "task"):
                rules = settings_class.__dataclass_fields__[name].metadata
                choices = ", ".join(f"`{choice!r}`" for choice in rules.get("choices", ()))
                key = f"{section}.{rules.get('key', name)}".lstrip(".")
                cell = (meaning or choices).replace("|", r"\|")
                rows.append(f"| `{key}` | `{defaults[name]!r}` | {cell} |")
    yield "\n".join(rows)


def render_package(package: ModuleType) -> Iterator[str]:
    for name in sorted(package.__all__, key=lambda name: (name.lower(), name)):
        yield from render_entry(package, name, "###")


def render_entry(module: ModuleType, name: str, heading: str) -> Iterator[str]:
    yield f"{heading} `{module.__name__}.{name}`"
    value = getattr(module, name)
    if not callable(value):
        yield "A constant."
        return
    node = parse_definition(value)
    if isinstance(node, ast.FunctionDef):
        yield f"`{format_signature(node)}`"
        yield from render_docstring(node)
        return
    methods = {child.name: child for child in node.body if isinstance(child, ast.FunctionDef)}
    constructor = methods.pop("__init__", None)
    if constructor:
        yield f"`{format_signature(constructor).replace('__init__', name)}`"
    yield from render_docstring(node)
    if constructor:
        yield from render_docstring(constructor)
    fields = [] if value is config.Experiment else list(iter_fields(node))  # See render_settings.
    if fields:
        yield "*Fields:*"
        yield "\n".join(f"- `{field}{default}` {text}".strip() for field, default, text in fields)
    for method in methods.values():
        if ast.get_docstring(method) and not re.match("_[^_]", method.name):
            summary, *details = render_docstring(method)
            yield f"**`{format_signature(method)}`** {summary}"
            yield from details


def parse_definition(value: object) -> ast.ClassDef | ast.FunctionDef:
    """Parses the source, which unlike introspection is the same for all Python versions."""
    tree = ast.parse(inspect.getsource(importlib.import_module(value.__module__)))
    return next(node for node in tree.body if getattr(node, "name", "") == value.__name__)


def format_signature(node: ast.FunctionDef) -> str:
    if any("property" in ast.unparse(decorator) for decorator in node.decorator_list):
        return node.name
    for argument in ast.walk(node.args):
        argument.annotation = None
    return f"{node.name}({re.sub(r'^(self|cls)(, |$)', '', ast.unparse(node.args))})"


def iter_fields(node: ast.ClassDef) -> Iterator[tuple[str, str, str]]:
    """Yields each public field's name, literal default and docstring."""
    for field, following in itertools.pairwise([*node.body, None]):
        if isinstance(field, ast.AnnAssign) and not field.target.id.startswith("_"):
            has_literal_default = field.value and not isinstance(field.value, ast.Call)
            default = f" = {ast.unparse(field.value)}" if has_literal_default else ""
            docstring = following.value.value if isinstance(following, ast.Expr) else ""
            yield field.target.id, default, " ".join(docstring.split())


def render_docstring(node: ast.ClassDef | ast.FunctionDef) -> Iterator[str]:
    """Yields the Markdown blocks of a Google-style docstring."""
    summary, *sections = SECTION.split(f"{ast.get_docstring(node) or ''}\n")
    yield from render_paragraphs(summary)
    for title, body, following_text in itertools.batched(sections, 3):
        yield from render_section(title, textwrap.dedent(body).strip())
        yield from render_paragraphs(following_text)


def render_section(title: str, body: str) -> Iterator[str]:
    if title in NAMED_SECTIONS:
        entries = re.sub(r"\n\s+", " ", body)
        yield f"*{title}:*"
        yield re.sub(r"^([\w*., ]+?):", r"- `\1`:", entries, flags=re.M)
    elif body.startswith(">>>"):
        yield from render_paragraphs(body)
    else:
        first, *others = render_paragraphs(re.sub(r"\n +", "\n", body))
        yield f"*{title}:* {first}"
        yield from others


def render_paragraphs(text: str) -> Iterator[str]:
    for paragraph in filter(None, text.strip().split("\n\n")):
        yield f"```pycon\n{paragraph}\n```" if paragraph.startswith(">>>") else paragraph


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_reference(), encoding="utf-8")
