import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from researchkit.core.errors import Unreadable, UserError
from researchkit.media.tables import number_rows, read_rows, read_table, write_table

FORMS = [
    'image,text,x\nd/é 1.jpg,"red, long",1.5\n',
    "X;Text;Image\r\n1,5;red, long;d\\é 1.jpg\r\n;;\r\n",
    'sep=;\nMy table\n\nimage;text;x;note\nd/é 1.jpg;"red, long";1,5;\n',
    "image\ttext\tx\rd/é 1.jpg\tred, long\t1.5\r",
    'Title,,\n"image", "text", "x"\n"d/é 1.jpg", "red, long", "1,5"',
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_record(tmp_path, form, encoding):
    (tmp_path / "t.csv").write_bytes(form.encode(encoding))
    (row,) = read_table(tmp_path / "t.csv", ["image", "x"], ["text"])
    assert (row.path("image"), row["text"], row.number("x")) == (tmp_path / "d/é 1.jpg", "red, long", 1.5)


@pytest.mark.parametrize(
    "text, message",
    [
        ("a,c\n1,2\n", "no column b"),
        ("a,b,B\n1,2,3\n", "twice"),
        ("a,b\n1,2,5\n", "line 2: 3 cells"),
        ('a,b\n1,"2\n3,4\n', "line 2.*quotes"),
        ('a,b\n\n1,"1,234"\n', "line 3.*1234 or 1.234"),
        ("a,b\n1,nan\n", "plain number"),
        ("PK\3\4\0\0", "not plain text"),
    ],
)
def test_doubtful_tables_are_refused(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        [row.number("b") for row in read_table(tmp_path / "t.csv", ["a", "b"])]


def test_rows_without_a_header(tmp_path):
    for text in ["a,1\n\nb c,2\n", "a;1\n;\nb c;2\n", "a\t1\n\nb c\t2"]:
        (tmp_path / "t.txt").write_text(text)
        assert read_rows(tmp_path / "t.txt") == [(1, ["a", "1"]), (3, ["b c", "2"])]


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.text('=+-@,;"\n\té a', max_size=8).map(str.strip), min_size=1, max_size=4))
def test_written_text_comes_back(tmp_path_factory, texts):
    path = tmp_path_factory.getbasetemp() / "round trip.csv"
    write_table(path, ["text", "n"], [(text, -n) for n, text in enumerate(texts)])
    assert [row["text"] for row in read_table(path, ["text", "n"])] == texts


@pytest.mark.parametrize("cell", ["#DIV/0!", "#N/A", "#NAME?"])
def test_a_spreadsheets_error_is_no_comment(cell):
    assert number_rows("# x y\n1,2\n#3,4\n", 2, "a.txt")[1].tolist() == [[1, 2]]
    with pytest.raises(Unreadable, match="a.txt.*line 2"):
        number_rows(f"1,2\n{cell},4\n5,6\n", 2, "a.txt")
