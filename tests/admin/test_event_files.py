import gzip
import io
import json

import pytest

from surefoot import Invalid
from surefoot.admin.event_files import read_rows
from surefoot.admin.formats.plain_events import plain_event

CSV = 'stream,type,id,units,note\nstock,added,007,10,"café, 2 lines\nof it"\nstock,removed,e2,-3.5,\n'
EVENTS = [
    {"stream": "stock", "type": "added", "id": "007", "data": {"units": 10, "note": "café, 2 lines\nof it"}},
    {"stream": "stock", "type": "removed", "id": "e2", "data": {"units": -3.5}},
]
JSON_LINES = "".join(json.dumps(event, ensure_ascii=False) + "\n" for event in EVENTS)


def read(content):
    content = content.encode() if isinstance(content, str) else content
    return [plain_event(row) for row in read_rows(io.BytesIO(content), "events")]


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
        (b"PK\3\4...", "workbook"),
        ("type,note\na,ok\nb,café\n".encode("cp1252"), "line 3: .*Save the file as UTF-8"),
        ("just some words\n", "line 1: .*column named type"),
        ("type,units\na,1,2\n", "line 2: It has 3 cells"),
        ("type,units,note\na,1\n", "line 2: It has 2 cells"),
        ("type,units,Units\na,1,2\n", "line 1: Two columns"),
        ('type,note\na,"never closed\n', "line 2: Its quoting"),
        ("type;units\na;1.234\n", "line 2: .*fraction or thousands"),
        ('type,units\na,"1,234"\n', "line 2: .*local style"),
        *((f"type,units\na,{cell}\n", "line 2: .*local style") for cell in ("(2)", "2-", "$12.5", "１２")),
        *((f"type,units\na,{cell}\n", "line 2: .*local style") for cell in ("+5", ".5", "1 200")),
        ("type,units\na,1.2E+11\n", "line 2: .*rounded"),
        *((f"type,time\na,{cell}\n", "line 2: .*unclear") for cell in ("01/02/2030", "203001310900")),
        *((f"type,time\na,{cell}\n", "line 2: .*no time") for cell in ("0001-01-01", "9999-12-31T23:59:59.9999999Z")),
        ('type,data\na,"{oops"\n', "line 2: .*not valid JSON"),
        ("type,units\n,1\n", "line 2: The event has no type"),
        ('{"type": "a"}\n{"type": ', "line 2: It is not one whole JSON object"),
        ('{"type": "a"}\n7\n', "line 2: An event must be a JSON object"),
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
    cells = ["007", "+4412345", "192.168.100.200", "1.2.3", "2030-01-31", "1e5"]
    assert [event.data["code"] for event in read("type,code\n" + "".join(f"a,{cell}\n" for cell in cells))] == cells


def test_small_exponents_are_numbers():
    assert [event.data["n"] for event in read("type,n\na,1e-05\na,-1.25E+01\n")] == [0.00001, -12.5]


def test_a_cloudevent_from_elsewhere_keeps_its_subject_id_and_time():
    attributes = {"specversion": "1.0", "source": "/shop", "subject": "order-7", "id": "1", "type": "paid"}
    [event] = read(json.dumps(attributes | {"time": "1970-01-01T09:01:00+09:00", "data": [1]}))
    assert (event.stream, event.id, event.time, event.data) == ("order-7", "1", 60, [1])
