import numpy as np
import pytest
from PIL import Image

from vaikit.data import open_samples
from vaikit.data.labels import with_labels
from vaikit.errors import DataError
from vaikit.ir.interface import Interface, Port


@pytest.fixture
def read(tmp_path):
    (tmp_path / "val").mkdir()
    for name in ("10.JPEG", "a b.JPEG", "é.JPEG"):
        Image.new("L", (2, 2)).save(tmp_path / "val" / name)

    def labels(text, encoding="utf-8", limit=None):
        (tmp_path / "labels.txt").write_bytes(text.encode(encoding))
        interface = Interface((Port("x", "float32", (1, 2, 2, 1), True),), ())
        samples = open_samples(tmp_path / "val", interface, preprocessing="raw", limit=limit)
        return [batch.samples[0].label for batch in with_labels(samples, tmp_path / "labels.txt").calls()]

    return labels


@pytest.mark.parametrize(
    "text",
    [
        "65\n7\n0",
        "# By model?\n65\n7\n#3\n0",
        "label\r\n65\r\n7\r\n\r\n0\r\n",
        "".join(f"{label:.18e}\n" for label in np.array([65, 7, 0])),
        "é.JPEG 0\n10.JPEG 65\na b.JPEG 7\nelse.JPEG 1",
        "0 é.JPEG\n65 10.JPEG\n7 a b.JPEG",
        'file,label\né.JPEG,0\n"a b.JPEG",7\n10.JPEG, 65',
        "Validation set 2024;;\n\nLabel;File;\n0,00;C:\\data\\val\\é.jpeg;\n7;val/a b.JPEG;\n65;./10.JPEG;\n;;",
        "id\tclass\né\t0\n10\t65.0\na b\t7",
        ",file,width,label\n0,é.JPEG,2,0\n1,10.JPEG,2,65\n2,a b.JPEG,2,7",
        "label,note\n6.5E+01,checked\n7E+00,checked\n0,",
        ",label\n0,65\n1,7\n2,0",
        "file,label\ne\u0301.JPEG,0\na\xa0b.JPEG,7\n10.JPEG,65",
        "file,label\n10.JPEG,65\nTeë Rédô-Soçgôtü,1\né.JPEG,0\na b.JPEG,7",
        "train/10.JPEG 1\nval/10.JPEG 65\nval/a b.JPEG 7\nval/é.JPEG 0",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_labels_as_people_keep_them(read, text, encoding):
    assert read(text, encoding) == [65, 7, 0]
    assert read(text, encoding, limit=2) == [65, 7]


def test_a_table_from_windows(read):
    assert read("file;label\r\né.JPEG;0\r\na b.JPEG;7\r\n10.JPEG;65", "cp1252") == [65, 7, 0]


def test_a_file_that_is_not_named_has_no_label(read):
    assert read("10.JPEG 1\né.JPEG 2") == [1, None, 2]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no class numbers"),
        pytest.param("a," + "b" * 200_000, "no table of labels", id="huge cell"),
        ("10.JPEG cat\né.JPEG dog", "no class numbers"),
        ("65\ncat\n0", "Line 2"),
        ("label\nn/a\n65\n7\n0", "Line 2"),
        ("65\n7.5\n0", "Line 2"),
        ("65\n#N/A\n7\n0", "Line 2"),
        ("label,file\n#DIV/0!,10.JPEG\n1,é.JPEG", "Line 2"),
        pytest.param("cat;" * 999, r"ends in 'cat cat.{50,60}\. Give", id="one long line"),
        ("file,label\n10.JPEG,\né.JPEG,1\na b.JPEG,1", "Line 2"),
        ("10.JPEG 1\n10.JPEG 2", "second class"),
        ("1,2\n3,4\n5,6", "several columns"),
        ("x/10.JPEG 1\ny/10.JPEG 2", "Several labels fit"),
        ("other.JPEG 1", "None of the data's files"),
        ("1\n2", "2 labels, but 3 files"),
    ],
)
def test_ambiguous_labels_are_refused(read, text, cause):
    with pytest.raises(DataError, match=cause):
        read(text)
