"""Locates and reads the public re-ID datasets, and any dataset with one of their layouts."""

import re
from collections.abc import Iterator
from pathlib import Path

from cefl_jax.data.discovery.image_listing import list_images
from cefl_jax.data.discovery.name_patterns import MARKET_FILE_NAME
from cefl_jax.data.manifests import read_manifest
from cefl_jax.data.records import JUNK, Crops, Dataset, Record
from reid_core import csv_reader, files
from reid_core.errors import InputError
from reid_core.text import format_list

MARKET_DIRECTORIES = ("bounding_box_train", "query", "bounding_box_test")
_VERI_DIRECTORIES = ("image_train", "image_query", "image_test")
_MSMT17_LISTS = ("list_train.txt", "list_val.txt", "list_query.txt", "list_gallery.txt")
_MANIFESTS = ("train.csv", "query.csv", "gallery.csv")
_MSMT17_LINE = re.compile(r"(?P<path>(?:.*/)?\d+_\d+_(?P<camera>\d+)_[^/]*?)\s+(?P<identity>\d+)")

# Matched against a dataset's path, in order: Occluded-Duke's name contains Duke's.
_PATH_PATTERNS = {
    "occluded_duke": r"occ(luded)?[\W_]*duke|duke.*occluded",
    "cuhk03_detected": r"cuhk[\W_]?03.*detected",
    "cuhk03_labeled": r"cuhk[\W_]?03.*labell?ed",
    "personx": r"person[ _-]?x(?![a-z])",
    "market": "market",
    "duke": "duke",
    "msmt": "msmt",
}
_CUHK03_NOTE = (
    "CUHK03-NP (Zhong et al., CVPR 2017) is read from cuhk03-np/detected or cuhk03-np/labeled."
)
_AVAILABILITY_NOTES = {
    "market": "Market-1501 is released for research by its authors (Zheng et al., ICCV 2015).",
    "duke": "DukeMTMC-reID was withdrawn by its owners, so this needs a copy of your own.",
    "msmt": "MSMT17 is released for research by its authors (Wei et al., CVPR 2018), on request.",
    "occluded_duke": "Occluded-Duke is derived from DukeMTMC-reID (Miao et al., ICCV 2019).",
    "cuhk03_detected": _CUHK03_NOTE,
    "cuhk03_labeled": _CUHK03_NOTE,
    "personx": "PersonX is released by its authors (Sun and Zheng, CVPR 2019).",
    "veri": "VeRi-776 is released for research by its authors (Liu et al., ECCV 2016).",
}
# The shipped configs set data.name to one of these, and data.root may point at another dataset.
_SHIPPED_CONFIG_NAMES = ("market", "duke", "msmt")
_ACCEPTED_LAYOUTS = """\
Put the data there, or pass --config.data.root=DIRECTORY. It, or a subdirectory, must contain
  bounding_box_train/ query/ bounding_box_test/   with names like 0001_c2_....jpg (most datasets)
  or image_train/ image_query/ image_test/ (VeRi-776)
  or list_{train,val,query,gallery}.txt beside train/ and test/ (MSMT17)
  or train.csv, query.csv and gallery.csv"""


def locate_dataset(root: str, name: str = "") -> Path:
    """Finds a dataset's directory.

    Args:
        root: The dataset's directory, or one up to two levels above it.
        name: The value of `data.name`, which selects among several datasets.

    Returns:
        The directory to pass to `read_dataset`.

    Raises:
        InputError: If no dataset matches, or several do.
    """
    if not str(root).strip():
        raise InputError("data.root is empty.", *_ACCEPTED_LAYOUTS.splitlines())
    root_path = Path(root).expanduser()
    is_root_dataset = _is_dataset(root_path)
    candidates = [root_path] if is_root_dataset else list(_find_datasets(root_path, max_depth=2))
    names = {directory: _identify_dataset(directory, root_path) for directory in candidates}
    if (
        is_root_dataset
        and name in _SHIPPED_CONFIG_NAMES
        and names[root_path] not in _SHIPPED_CONFIG_NAMES
    ):
        return root_path
    matches = [directory for directory in candidates if name and names[directory] == name]
    matches = matches or [directory for directory in candidates if not name or not names[directory]]
    if len(matches) > 1:
        raise InputError(
            f"{root_path} contains several datasets; choose one: {format_list(map(str, matches))}"
        )
    if matches:
        return matches[0]
    if is_root_dataset:
        actual_name = names[root_path]
        diagnosis = f"That is {actual_name}; to use it, pass --config.data.name={actual_name}."
    elif root_path.is_dir():
        contents = format_list(sorted(path.name for path in root_path.iterdir()))
        diagnosis = f"It contains: {contents or 'nothing'}."
        if names:
            diagnosis += f" Matching values of data.name: {format_list(sorted({*names.values()}))}."
    else:
        diagnosis = "No such directory."
    advice = f"{_ACCEPTED_LAYOUTS}\n{_AVAILABILITY_NOTES.get(name, '')}".splitlines()
    raise InputError(f"No {name or 're-identification'} data at {root_path}. {diagnosis}", *advice)


def read_dataset(directory: Path) -> Dataset:
    """Returns the dataset in `directory`, without its junk images (identity -1)."""
    name = _get_display_name(directory)
    if _contains_all(directory, _MANIFESTS):
        splits = [Crops.of(read_manifest(directory / manifest)) for manifest in _MANIFESTS]
    elif _contains_all(directory, MARKET_DIRECTORIES):
        splits = [_read_market_split(directory / split) for split in MARKET_DIRECTORIES]
    elif _contains_all(directory, _VERI_DIRECTORIES):
        splits = [_read_market_split(directory / split) for split in _VERI_DIRECTORIES]
    else:
        name, splits = _read_msmt17(directory)
    train, query, gallery = (split[split.identities != JUNK] for split in splits)
    return Dataset(name, train, query, gallery, directory)


def _identify_dataset(directory: Path, root: Path) -> str:
    """Returns the `data.name` of a public dataset, from its layout and path, or else ""."""
    if _contains_all(directory, _MSMT17_LISTS):
        return "msmt"
    if _contains_all(directory, _VERI_DIRECTORIES):
        return "veri"
    suffix = _get_display_name(directory) if directory == root else _get_variant_name(directory)
    text = f"{directory.relative_to(root)} {suffix}".lower()
    return next((name for name, pattern in _PATH_PATTERNS.items() if re.search(pattern, text)), "")


def _get_display_name(directory: Path) -> str:
    return _get_variant_name(directory) or directory.resolve().name


def _get_variant_name(directory: Path) -> str:
    """Returns `PARENT/NAME` for a CUHK03-NP variant, whose own name omits the dataset, or ""."""
    resolved = directory.resolve()
    is_variant = resolved.name.lower() in ("detected", "labeled", "labelled")
    return f"{resolved.parent.name}/{resolved.name}" if is_variant else ""


def _contains_all(directory: Path, names: tuple[str, ...]) -> bool:
    return all((directory / name).exists() for name in names)


def _is_dataset(directory: Path) -> bool:
    layouts = (MARKET_DIRECTORIES, _VERI_DIRECTORIES, _MSMT17_LISTS, _MANIFESTS)
    return any(_contains_all(directory, names) for names in layouts)


def _find_datasets(directory: Path, max_depth: int) -> Iterator[Path]:
    for child in sorted(directory.glob("*/")):
        if files.is_system_file(child.name):
            continue
        if _is_dataset(child):
            yield child
        elif max_depth > 1:
            yield from _find_datasets(child, max_depth - 1)


def _read_market_split(directory: Path) -> Crops:
    records = []
    for path in list_images([directory], recursive=False):
        match = MARKET_FILE_NAME.match(Path(path).name)
        if not match:
            raise InputError(f"{path} must start with an identity and a camera, as in 0001_c2_.")
        records.append(Record(path, str(int(match["camera"])), str(int(match["identity"]))))
    return Crops.of(records)


def _read_msmt17(directory: Path) -> tuple[str, list[Crops]]:
    """Returns the name and splits. The name has the version: V2 blurs faces and scores lower."""
    is_v2 = (directory / "mask_train_v2").is_dir()
    train_directory = directory / ("mask_train_v2" if is_v2 else "train")
    test_directory = directory / ("mask_test_v2" if is_v2 else "test")
    image_directories = (train_directory, train_directory, test_directory, test_directory)
    train, validation, query, gallery = (
        list(_read_msmt17_list(directory / list_name, image_directory))
        for list_name, image_directory in zip(_MSMT17_LISTS, image_directories, strict=True)
    )
    splits = [Crops.of(records) for records in (train + validation, query, gallery)]
    return "MSMT17_V2" if is_v2 else "MSMT17_V1", splits


def _read_msmt17_list(list_path: Path, image_directory: Path) -> Iterator[Record]:
    if not image_directory.is_dir():
        raise InputError(f"{list_path} lists images in {image_directory}, which does not exist.")
    for line_number, line in enumerate(csv_reader.read_text(list_path).splitlines(), start=1):
        line = line.strip().replace("\\", "/")
        if match := _MSMT17_LINE.fullmatch(line):
            path = str(image_directory / match["path"])
            yield Record(path, str(int(match["camera"])), str(int(match["identity"])))
        elif line:
            raise InputError(
                f"{list_path}, line {line_number}: expected a line like "
                f"'0000/0000_045_12_0303morning_0006_2.jpg 0', got {line[:80]!r}."
            )
