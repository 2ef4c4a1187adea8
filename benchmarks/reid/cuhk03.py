"""Converts CUHK03's first camera pair to the layouts that docs/results/reid.md uses.

    python -m benchmarks.reid.cuhk03 CUHK03/labeled OUT

The input has train/ and val/, with names PPPP_SS.jpg: slots 0-4 are one camera, 5-9 the other.
OUT/labelled is in Market-1501's layout, with val's first camera as the query. OUT/crops has the
training images, in one directory per camera, under hashed names.
"""

import argparse
import hashlib
import shutil
from pathlib import Path


def copy_file(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    for split in "train", "val":
        for path in sorted((options.source / split).glob("*.jpg")):
            person, slot = map(int, path.stem.split("_"))
            camera = slot // 5 + 1
            test_directory = ("query", "bounding_box_test")[camera - 1]
            directory = "bounding_box_train" if split == "train" else test_directory
            name = f"{person + 1:04d}_c{camera}_{slot}.jpg"
            copy_file(path, options.out / "labelled" / directory / name)
            if split == "train":
                name = f"camera {camera}/{hashlib.sha256(path.name.encode()).hexdigest()[:12]}.jpg"
                copy_file(path, options.out / "crops" / name)


if __name__ == "__main__":
    main()
