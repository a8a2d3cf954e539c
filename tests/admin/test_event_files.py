import gzip
import io
import json
from datetime import UTC, datetime

import pytest

from surefoot import Invalid
from surefoot.admin.event_files import read_rows
from surefoot.admin.formats.notation import Notation
from surefoot.admin.formats.plain_events import EVENTS as SCHEMA
from surefoot.admin.formats.plain_events import plain_event
from surefoot.admin.formats.rows import Columns, Schema

CSV = 'stream,type,id,units,note\nstock,added,007,10,"café, 2 lines\nof it"\nstock,removed,e2,-3.5,\n'
EVENTS = [
    {"stream": "stock", "type": "added", "id": "007", "data": {"units": 10, "note": "café, 2 lines\nof it"}},
    {"stream": "stock", "type": "removed", "id": "e2", "data": {"units": -3.5}},
]
JSON_LINES = "".join(json.dumps(event, ensure_ascii=False) + "\n" for event in EVENTS)


def read(content, *mapped, **notation):
    content = content.encode() if isinstance(content, str) else content
    columns = Columns(SCHEMA, mapped)
    return [
        plain_event(row, columns) for row in read_rows(io.BytesIO(content), "events", columns, Notation(**notation))
    ]


def table(column, cells, delimiter=","):
    return f"type{delimiter}{column}\n" + "".join(f'a{delimiter}"{cell}"\n' for cell in cells)


def times(*cells, **notation):
    events = read(table("time", cells), **notation)
    return [f"{datetime.fromtimestamp(event.time, UTC):%F %H:%M}".removesuffix(" 00:00") for event in events]


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        "\ufeff" + CSV,
        CSV.replace('"\n', '"\r\n').replace("note\n", "note\r\n"),
        "\n\n" + CSV.replace('"\n', '"\n\n,,,,\n') + "\n",
        CSV.replace(",", ";").replace("café;", "café,"),
        CSV.replace(",", "\t").replace("café\t", "café,"),
        "Stock movements, March\n\n" + CSV,
        CSV.replace("stream,type,id,units", "Stream, Event Type, ID, UNITS"),
        CSV + CSV.partition("\n")[0],
        CSV.encode("utf-16"),
        CSV.encode("utf-16-be"),
        JSON_LINES,
        "\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n"),
        JSON_LINES.encode("utf-16"),
        gzip.compress(JSON_LINES.encode(), mtime=0),
        json.dumps(EVENTS),
        json.dumps(EVENTS, indent=2),
        "\n".join(json.dumps(event, indent=2) for event in EVENTS),
    ],
    ids=lambda content: "",
)
def test_files_as_people_save_them_read_like_clean_ones(content):
    assert [{name: getattr(event, name) for name in EVENTS[0]} for event in read(content)] == EVENTS


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "is empty"),
        (b"PK\3\4\x14\0...", "workbook"),
        ("type,note\na,ok\nb,café\n".encode("cp1252"), "line 3: .*--encoding cp1252"),
        ("just some words\n", "line 1: .*column named type"),
        ("type,units\na,1,2\n", "line 2: It has 3 cells"),
        ("type,units,note\na,1\n", "line 2: It has 2 cells"),
        ("type,units,Units\na,1,2\n", "line 1: Two columns"),
        ('type,note\na,"never closed\n', "line 2: Its quoting"),
        ("a:b,c\n1,2\n", "Its columns are 'a:b', 'c'. .*--map FIELD=COLUMN"),
        ("type;units\na;1.234\n", "line 2: .*--decimal point for 1.234 or --decimal comma for 1234"),
        ('type,units\na,"1,234"\n', "line 2: .*--decimal point for 1234 or --decimal comma for 1.234"),
        (table("n", ["1.234", "2,5", "2.5"]), "line 2: .*mixes notations"),
        ('type,price,sizes\na,1.250,"1,2"\n', "line 2: .*'1.250' is ambiguous"),
        ("type;price;edition\na;1,250;1.2\n", "line 2: .*'1,250' is ambiguous"),
        (table("n", ["$5", "€5"]), "line 3: .*another currency"),
        (table("time", ["01/02/2030"]), "line 2: .*--dates dmy for 2030-02-01 or --dates mdy for 2030-01-02"),
        (table("time", ["14/03/26"]), "line 2: .*--dates dmy for 2026-03-14 or --dates ymd for 2014-03-26"),
        (table("time", ["14/02/2030", "01/02/2030", "02/14/2030"]), "line 3: .*mixes notations"),
        ("type,units\na,1.2E+11\n", "line 2: .*rounded"),
        *((table("time", [cell]), "line 2: .*unclear") for cell in ("203001310900", "31/02/2030", "soon")),
        *((table("time", [cell]), "line 2: .*unclear") for cell in ("14 Mar", "March 2026", "09:30", "Friday", "1/2")),
        (table("time", ["46095"]), "line 2: .*Format the column as dates"),
        (table("time", ["14 Mar 2026 09:00 IST"]), "line 2: .*zone as an offset"),
        ('{"specversion": "1.0", "type": "a", "data": 1, "data_base64": "MQ=="}', "has both"),
        ('{"specversion": "1.0", "type": "a", "data_base64": "?"}', "not Base64"),
        *((f"type,time\na,{cell}\n", "line 2: .*no time") for cell in ("0001-01-01", "9999-12-31T23:59:59.9999999Z")),
        ('type,data\na,"{oops"\n', "line 2: .*not valid JSON"),
        ("type,units\n,1\n", "line 2: The event has no type"),
        ('{"type": "a"}\n{"type": ', "line 2: It is not one whole JSON object"),
        ('{"type": "a"}\n7\n', "line 2: A row must be a JSON object"),
        ('[{"type": "a"},\n{"type": "b"}', "line 2: The array is not closed"),
        ('{"type": "a", "revision": 0}', "from 1 up"),
        ('{"type": "a", "data": 1, "units": 2}', "cannot be merged"),
        ('{"type": "a", "data": ' + "[" * 100_000 + "}", "line 1"),
    ],
    ids=lambda value: "",
)
def test_what_is_unclear_is_refused_with_its_line(content, words):
    with pytest.raises(Invalid, match=words):
        read(content)


def test_codes_that_look_like_numbers_stay_text():
    cells = ["007", "+4412345", "192.168.100.200", "1.2.3", "2030-01-31", "1e5", "1,2,3", "12%", "-", "$", "."]
    assert [event.data["code"] for event in read(table("code", cells))] == cells


@pytest.mark.parametrize("delimiter", [",", ";"])
@pytest.mark.parametrize(
    "values",
    [
        {"2,5": 2.5, "1.250,75": 1250.75, "1 250,75": 1250.75, "0,125": 0.125, "1,5E-05": 0.000015},
        {"1,250.75": 1250.75, "1'250.75": 1250.75, "1,25,000.5": 125000.5, "1e-05": 0.00001, "-1.25E+01": -12.5},
        {"(2)": -2, "2-": -2, "−2": -2, "+5": 5, ".5": 0.5, "1 200": 1200, "１２": 12, "1,234,567": 1234567},
        {"$12.5": 12.5, "-$3": -3, "$-3": -3, "($1,200.00)": -1200.0},
        {"1,250": 1.25, "1.250": 1250, "3,10 €": 3.1},
        {"1,250": 1250, "1.250": 1.25, "3.10": 3.1},
    ],
    ids=["comma", "point", "signs", "currency", "a later comma decides", "a later point decides"],
)
def test_numbers_are_read_as_people_write_them(values, delimiter):
    assert repr([event.data["n"] for event in read(table("n", values, delimiter))]) == repr(list(values.values()))


def test_a_column_decides_before_the_file_and_an_option_before_both():
    assert [event.data for event in read("type;a;b\nx;1.250;2,5\n")] == [{"a": 1250, "b": 2.5}]
    assert read("type;a;b\nx;1.250;2,5\nx;3.5;\n")[0].data == {"a": 1.25, "b": 2.5}
    assert read("type,a\nx,1.250\n")[0].data == {"a": 1.25}
    assert read("type,a\nx,1.250\n", decimal="comma")[0].data == {"a": 1250}
    with pytest.raises(Invalid, match=r"line 2: .*does not fit --decimal comma"):
        read("type,a\nx,1.25\n", decimal="comma")


def test_dates_are_read_as_people_write_them():
    days = ["2026/03/14", "14 Mar 2026", "14.03.2026", "14/03/2026", "3/14/26", "March 14, 2026", "14-Mar-26"]
    assert times(*days) == ["2026-03-14"] * len(days)
    moments = [
        "2026/03/04 8:30",
        "2026-3-4 8:30 AM UTC",
        "Wed, 04 Mar 2026 09:30:00 +0100",
        "Wed Mar 04 2026 09:30:00 GMT+0100 (Central European Standard Time)",
        "4 March 2026 09:30 CET",
        "2026-03-04 14:00:00 +0530 IST",
        "20260304083000",
        *("1772613000" + "0" * zeros for zeros in (0, 3, 6, 9)),
    ]
    assert times(*moments) == ["2026-03-04 08:30"] * len(moments)


def test_the_order_of_a_date_comes_from_its_column_or_from_the_option():
    assert times("01/02/2030 9:05", "14/02/2030") == ["2030-02-01 09:05", "2030-02-14"]
    assert times("01/02/2030", "02/14/2030") == ["2030-01-02", "2030-02-14"]
    assert times("01/02/03", "2030-05-06", dates="ymd") == ["2001-02-03", "2030-05-06"]
    assert read('{"type": "a", "time": "01/02/1970"}\n{"type": "a", "time": "01/13/1970"}')[0].time == 86400


@pytest.mark.parametrize("content", ["Name,type,id,At\nadded,big,7,1970-01-02\n", None], ids=["CSV", "JSON"])
def test_mapped_columns_replace_the_usual_ones(content):
    content = content or '{"Name": "added", "type": "big", "id": 7, "At": "1970-01-02"}'
    [event] = read(content, "type=name", "time=At", "id=")
    assert (event.type, event.time, event.id, event.data) == ("added", 86400, None, {"type": "big", "id": 7})
    with pytest.raises(Invalid, match=r"no column 'when' for --map time. Its columns are 'Name', 'type'"):
        read(content, "time=when")


@pytest.mark.parametrize("mapped", [["kind=a"], ["type"], ["type="], ["id=a", "id=b"], ["id=a", "stream=A"]])
def test_a_wrong_map_is_refused(mapped):
    with pytest.raises(Invalid, match="--map"):
        Columns(SCHEMA, mapped)


def test_another_encoding_is_read_when_it_is_named():
    assert read("type,note\na,café €\n".encode("cp1252"), encoding="cp1252")[0].data == {"note": "café €"}
    with pytest.raises(Invalid, match="--encoding takes"):
        Notation(encoding="base64")


def test_rows_of_another_schema_can_be_read():
    columns = Columns(Schema({"key": ("key",), "receipt": ("receipt",)}, "key", values=["receipt"]), ["key=Ref"])
    [row] = read_rows(io.BytesIO(b'Payouts\nRef;Receipt;Fee\n12;"{""id"": 1}";0,5\n'), "payouts", columns)
    assert (row.line, row.fields) == (3, {"ref": "12", "receipt": {"id": 1}, "fee": 0.5})


@pytest.mark.parametrize(
    ("members", "data"),
    [
        ({"data_base64": "eyJhIjoxfQ==", "datacontenttype": "application/ld+json; charset=utf-8"}, {"a": 1}),
        ({"data_base64": "eyJhIjoxfQ=="}, b'{"a":1}'),
        ({"data": '{"a":1}'}, '{"a":1}'),
        ({"data": None, "subject": None, "time": None}, None),
        ({"data": 1, "version": "1.2.0", "revision": "abc", "event": "x", "timestamp": "x", "payload": 2}, 1),
    ],
)
def test_the_data_of_a_cloudevent_is_as_specified_and_extensions_are_only_attributes(members, data):
    [event] = read(json.dumps({"specversion": "1.0", "source": "/shop", "id": "1", "type": "paid"} | members))
    assert event[:8] == ("/shop", "paid", data, "1", None, None, None, None)


def test_a_cloudevent_from_elsewhere_keeps_its_subject_id_and_time():
    attributes = {"specversion": "1.0", "source": "/shop", "subject": "order-7", "id": "1", "type": "paid"}
    [event] = read(json.dumps(attributes | {"time": "1970-01-01T09:01:00+09:00", "data": [1]}))
    assert (event.stream, event.id, event.time, event.data) == ("order-7", "1", 60, [1])
