import pytest

from cefl_jax import InputError
from cefl_jax.data.manifests import read_manifest
from cefl_jax.data.records import Record


def parse_manifest(tmp_path, text, encoding="utf-8"):
    (tmp_path / "crops.csv").write_bytes(text.encode(encoding))
    return read_manifest(tmp_path / "crops.csv")


@pytest.mark.parametrize(
    "text",
    [
        "path,camera,identity,track\na/é.jpg,gate,007,3\nb.jpg,yard,7,\n",
        "\ufeffPath;Camera;Identity;Track\r\na\\é.jpg;gate\xa0;007;\uff13\r\n;;;\r\n\r\nb.jpg;yard;7;\r\n",
        "March\n\nFile name\tCam ID\tPID\tTrack ID\n./a/é.jpg\tgate\t007\t3.0\nb.jpg\tyard\t7",
        'sep=,\nx, track ,"path", camera,identity,\n"x,y",3, a/é.jpg ,gate,007,\n,NA,b.jpg,yard,7',
        "Image name,Camera No.,Person #,Track Nr,score\na/é.jpg,gate,007,3,1\nb.jpg,yard,7,,1\n",
        "path,camera,identity,track\ra/é.jpg,gate,007,3\rpath,camera,identity,track\rb.jpg,yard,7,",
    ],
)
def test_spreadsheet_variants_equal_the_clean_manifest(tmp_path, text):
    expected = [
        Record(str(tmp_path / "a" / "é.jpg"), "gate", "007", "3"),
        Record(str(tmp_path / "b.jpg"), "yard", "7", ""),
    ]
    assert parse_manifest(tmp_path, text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.jpg,gate\n", "needs a header"),
        ("path,camera\n", "lists no images"),
        ("path,image\na,b\n", "path and image could each be"),
        ("path,camera\na,b.jpg,gate\n", "line 2: more cells"),
        ("path,Source camera\na.jpg,gate\n", "is the column 'Source camera' the camera"),
        ("path,camera\n,gate\n", "line 2: there is no image path"),
        ("path,camera\na.jpg,gate\na.jpg,yard\n", "line 3: .* listed again"),
    ],
)
def test_ambiguous_manifest_error_names_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        parse_manifest(tmp_path, text)


@pytest.mark.parametrize("name", ["NA", "None", "null"])
def test_na_is_a_valid_camera_name(tmp_path, name):
    assert parse_manifest(tmp_path, f"path,camera,track\na.jpg,{name},{name}")[0][1:4] == (
        name,
        "",
        "",
    )


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_non_utf8_encoding_is_rejected(tmp_path, encoding):
    with pytest.raises(InputError, match="CSV UTF-8"):
        parse_manifest(tmp_path, "path\né.jpg\n", encoding)


def test_numeric_frame_time_and_box_columns_are_parsed(tmp_path, capsys):
    text = "path;Frame No.;Time (s);x;y;w;h\na.jpg;12.0;0,48;-1;2;3;4\nb.jpg;;;;;;\n"
    assert [record.sighting for record in parse_manifest(tmp_path, text)] == [
        (12, 0.48, -1, 2, 3, 4),
        (None,) * 6,
    ]
    (record,) = parse_manifest(tmp_path, "path,frame,seconds\na.jpg,f12.png,3")
    assert record.sighting[:2] == (None, 3) and "'frame' is not used" in capsys.readouterr().err
    records = parse_manifest(tmp_path, "path;frame;seconds\na.jpg;1,412;1,056\nb.jpg;2,000;0.5")
    assert [record.sighting[:2] for record in records] == [(1412, None), (2000, None)]
