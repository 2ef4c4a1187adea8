"""Recognises cameras, identities, sessions and detector classes in file and directory names."""

import math
import re
from collections.abc import Collection, Sequence

MARKET_FILE_NAME = re.compile(r"(?P<identity>-?\d+)_c(?P<camera>\d+)", re.IGNORECASE)
_MSMT17_FILE_NAME = re.compile(
    r"(?P<identity>\d{4})_\d{3}_(?P<camera>\d\d)_\d{4}(?:morning|noon|afternoon)_"
)
# Market-1501's `0002_c1s3_000451_03`, with a sequence, and DukeMTMC-reID's `0001_c2_f0046182`.
_FRAME_NUMBER = re.compile(r"-?\d+_c\d+(?:s(?P<sequence>\d+)_|_f)(?P<frame>\d+)", re.IGNORECASE)
_CAMERA_NUMBER = re.compile(
    r"(?<![a-z\d])(?:(?P<word>cam(?:era)?[ _-]?)|c)(?P<number>\d+)(?=s\d|[\W_]|$)", re.IGNORECASE
)
# More distinct numbers than this after a bare "c" may be crop counters: `c0.jpg`, `c1.jpg`, ...
_MAX_BARE_CAMERA_NUMBERS = 16

_WEEKDAY = r"(?:mon|tues?|wed(?:nes)?|thu(?:rs?)?|fri|sat(?:ur)?|sun)(?:day)?"
_MONTH = (
    r"jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?"
)
_YEAR = r"20[1-4]\d"
_DATE = (
    rf"{_YEAR}(?:[-_. ]?(?:0[1-9]|1[0-2])(?:[-_. ]?[0-3]\d(?:t\d+z?)?)?(?!\d)|[-_. ]|$|\d{{10}}$)"
    rf"|\d\d?[-_. ]\d\d?[-_. ]{_YEAR}"
)
_PERIOD = r"today|yesterday|day|night|morning|noon|afternoon|evening|week|month|hour|am|pm"
_BATCH = (
    r"batch|part|chunk|shard|session|shift|run|exp|predict|take"
    r"|(?:bounding_box_)?(?:train|test)|val|valid|validation|query|gallery"
)
_SESSION = re.compile(
    rf"(?:{_DATE}|[\d\W_]*(?:{_WEEKDAY}|{_MONTH}|{_PERIOD}|{_BATCH}))"
    rf"(?:[\d\W_]|{_WEEKDAY}|{_MONTH}|{_PERIOD})*",
    re.IGNORECASE,
)
# Detector classes. A synonym of "person" counts only beside one of the other classes.
_PERSON_SYNONYMS = {"people", "persons", "pedestrian", "pedestrians", "human"}
_OTHER_CLASSES = {
    *("backpack", "bicycle", "bus", "car", "cyclist"),
    *("face", "head", "motor", "truck", "van"),
}


def parse_benchmark_labels(file_name: str) -> tuple[str, str]:
    """Returns the camera and identity in a Market-1501 or MSMT17 file name, or `("", "")`."""
    match = MARKET_FILE_NAME.match(file_name) or _MSMT17_FILE_NAME.match(file_name)
    return (str(int(match["camera"])), str(int(match["identity"]))) if match else ("", "")


def parse_benchmark_frame(file_name: str) -> tuple[str, float]:
    """Returns the sequence and frame in a Market-1501 or DukeMTMC file name, or `("", nan)`."""
    match = _FRAME_NUMBER.match(file_name)
    return (match["sequence"] or "", float(match["frame"])) if match else ("", math.nan)


def parse_camera_numbers(names: Sequence[str]) -> list[str]:
    """Extracts the camera number from names such as `cam-03_x` and `c3_x`.

    Args:
        names: File or directory names.

    Returns:
        A number or "" for each name, or an empty list unless most names have a camera number.
    """
    matches = [_CAMERA_NUMBER.search(name) for name in names]
    numbers = [str(int(match["number"])) if match else "" for match in matches]
    bare_numbers = {match["number"] for match in matches if match and not match["word"]}
    are_counters = len(bare_numbers) > max(_MAX_BARE_CAMERA_NUMBERS, len(names) / 2)
    return numbers if 2 * numbers.count("") < len(names) and not are_counters else []


def is_session_directory(path_parts: Sequence[str]) -> bool:
    """Returns whether the last of `path_parts` names a date, a time, a batch or a split."""
    *parents, name = path_parts
    if re.fullmatch(r"\d\d", name):  # As in 2024/03/01.
        while parents and re.fullmatch(r"\d\d", parents[-1]):
            parents.pop()
        return bool(parents and re.fullmatch(_YEAR, parents[-1]))
    return bool(_SESSION.fullmatch(name))


def find_person_class(sibling_names: Collection[str]) -> str:
    """Returns the person directory if `sibling_names` are a detector's classes, or else ""."""
    name_by_word = {re.sub(r"[\d\W_]|class", "", name.lower()): name for name in sibling_names}
    synonyms = _PERSON_SYNONYMS if _OTHER_CLASSES & name_by_word.keys() else set()
    matches = [name for word, name in name_by_word.items() if word == "person" or word in synonyms]
    # `person_1` and `person_2` are identities, not classes.
    is_unique = sum("person" in name.lower() for name in sibling_names) <= 1
    return matches[0] if matches and is_unique and len(name_by_word) > 1 else ""


def is_functional_dependency(keys: Sequence[str], values: Sequence[str]) -> bool:
    """Returns whether equal `keys` always have equal `values`."""
    return len(set(zip(keys, values, strict=True))) == len(set(keys))
