import pandas as pd
import pytest

import covey
from covey.notebook._data import read_sources

TABLE = pd.DataFrame({"city": ["Köln", "Zürich"], "price": [1234.5, 2.25], "units": [3, 4]})


def test_three_kinds_of_file_reach_the_model_correctly_described(analysis, tmp_path):
    files = [tmp_path / name for name in ("it's 2024.csv", "book.xlsx", "lake.parquet")]
    files[0].write_bytes("\ufeffcity;price;units\r\nKöln;1.234,5;3\r\nZürich;2,25;4\r\n".encode())
    with_total = pd.DataFrame([*TABLE.values, ["Total", 1236.75, 7]], columns=TABLE.columns)
    with_total.to_excel(files[1], index=False, startrow=2, startcol=1)
    TABLE.to_parquet(files[2])
    files.append(tmp_path / "typed.csv")
    files[3].write_text("day,net\n01.02.2024,1.5\n02.02.2024,(17.75)\n")
    analysis.run(data=files, planner=["Nothing."])
    described = "DataFrame, 2 rows, 3 columns: 'city' str, 'price' float64, 'units' int64"
    for name in ("it_s_2024", "book", "lake"):
        assert f"\n{name}: {described}\n{TABLE!r}\n" in analysis.seen["planner"][0]
    warned = "'day' str, 'net' str (looks like numbers, but is text because of cells such as '(17"
    assert warned in analysis.seen["planner"][0]


def test_a_spreadsheet_error_is_missing_and_a_sparse_row_is_data(tmp_path):
    table = loaded(tmp_path / "t.csv", "a;b;c\nx;1,5;1\n\ny;;\nz;#DIV/0!;2\nw;2,5;3\nv;;\n")
    assert (list(table.a), table.b.sum()) == (list("xyzwv"), 4)


def loaded(path, text, decimal=None):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    [source] = read_sources([path], path.parent, decimal)
    return eval(source.tables["df"].replace(repr(path.name), repr(str(path))), {"pd": pd})


@pytest.mark.parametrize(
    "text",
    [
        "city,price,units\nKöln,1234.5,3\nZürich,2.25,4",
        "city, price, units\nKöln, 1234.5, 3\nZürich, 2.25, 4\n",
        'city,price,units\nKöln,"1,234.5",3\nZürich,2.25,4\n',
        "city\tprice\tunits\rKöln\t1234,5\t3\rZürich\t2,25\t4\r",
        "city;price;units\nKöln;1 234,5;3\nZürich;2,25;4\n",
        "city;price;units\nKöln;1\u202f234,5;3\nZürich;2,25;4\n",
        "sep=;\ncity;price;units\nKöln;1234,5;3\nZürich;2,25;4\n",
        "Sales, in euros;;\n;;\ncity;price;units\nKöln;1234,5;3\n;;\nZürich;2,25;4\n;;\n",
        "Sales\n\ncity,price,units,,\nKöln,1234.5,3,,\n\nZürich,2.25,4,,\n",
        "city,price,units\nKöln,1234.5,3,\nZürich,2.25,4,\n",
        "```csv\ncity,price,units\nKöln,1234.5,3\nZürich,2.25,4\n```\n",
        "city;price;units\nKöln;1234,5;3\nZürich;2,25;4\n;;\nSource: the tills;;\n",
    ],
)
def test_a_csv_file_as_people_save_it_gives_the_same_table(tmp_path, text):
    pd.testing.assert_frame_equal(loaded(tmp_path / "t.csv", text), TABLE)


@pytest.mark.parametrize(
    ("text", "decimal", "columns"),
    [
        ("x\n1,5\n2,5\n", None, {"x": [1.5, 2.5]}),
        ("a;b\n1,5;2,5\n3,5;4,5\n", None, {"a": [1.5, 3.5], "b": [2.5, 4.5]}),
        ("1,2\n3,4\n", None, {0: [1, 3], 1: [2, 4]}),
        ("id;n\n007;1,234\n", ",", {"id": ["007"], "n": [1.234]}),
        ("id;n\n007;1,234\n", ".", {"id": ["007"], "n": [1234]}),
        ("day;n\n01.02.2024;1.234,5\n", None, {"day": ["01.02.2024"], "n": [1234.5]}),
    ],
)
def test_numbers_and_codes_keep_their_sense(tmp_path, text, decimal, columns):
    assert loaded(tmp_path / "t.csv", text, decimal).to_dict("list") == columns


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", "a;b\nx;1,234\n", 'column "b": 1,234 can be read in two ways'),
        ("t.csv", "a,b\n1,2\n3,4\n5,6,7\n", "row 4 has 3 values"),
        ("t.csv", "a,b\n", "has no rows of data"),
        ("t.csv", "a,b\nKöln,1\n".encode("cp1252"), "line 2 is not UTF-8"),
        ("t.xlsx", "a,b\n1,2\n", "is not an Excel workbook"),
        ("t.xls", "a", "covey reads .csv"),
    ],
)
def test_a_file_that_cannot_be_read_for_certain_is_refused(tmp_path, name, text, message):
    with pytest.raises(covey.UsageError, match=message):
        loaded(tmp_path / name, text)
