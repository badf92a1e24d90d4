import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from convkernels.errors import InvalidProblem
from convtune.workloads import Defaults, files

CSV = """name,input,filter,stride,padding,bias,dtype,count
stem,8x3x224x224,64x3x7x7,2,3,false,bf16,1
block,"8,64,56,56","[64, 64, 3, 3]",,same,true,,4
"""
SEMICOLONS = CSV.replace(",", ";").replace('"8;64;56;56"', "8,64,56,56").replace("; ", ", ")
KEYS = [
    "fwd.bf16.nchw.i8x3x224x224.f64x3x7x7.s2.p3",
    "fwd.f32.nchw.i8x64x56x56.f64x64x3x3.p1.bias",
]
HEADER, *ROWS = CSV.splitlines()


def keys(name, content, **defaults):
    data = content.encode() if isinstance(content, str) else content
    return [problem.key for problem in files.read(name, data, Defaults.parse(defaults)).problems]


SAVED = {
    "clean": CSV,
    "byte-order mark": CSV.encode("utf-8-sig"),
    "UTF-16 with tabs": SEMICOLONS.replace(";", "\t").encode("utf-16"),
    "a Windows code page": ("Größen\n" + CSV).encode("cp1252"),
    "semicolons": "sep=;\n" + SEMICOLONS,
    "CRLF": CSV.replace("\n", "\r\n"),
    "CR": CSV.replace("\n", "\r"),
    "capitals": CSV.upper(),
    "empty rows": CSV.replace("\n", "\n,,,,,,,\n\n"),
    "a title": 'Input and filter sizes, 2nd try,,\n"made\nby me"\n\n' + CSV,
    "empty columns": "".join(f",{line},,\n" for line in CSV.splitlines()),
    "row numbers": f",{HEADER}\n0,{ROWS[0]}\n1,{ROWS[1]}",
    "floats": CSV.replace(",2,3,", ",2.0,3.00E+00,"),
    "notes": f'{HEADER},Notes\n{ROWS[0]},"a,\nb"\n{ROWS[1]}',
    "two files joined": f"{HEADER}\n{ROWS[0]}\n# more, later\n\ufeff{HEADER}\n{ROWS[1]}\n",
    "keys": "Key\n" + "\n".join(KEYS),
}


@pytest.mark.parametrize("name", ["shapes.CSV", "shapes.txt"])
@pytest.mark.parametrize("form", SAVED)
def test_csv_as_spreadsheets_save_it(name, form):
    assert keys(name, SAVED[form]) == KEYS


def test_csv_keeps_names_and_counts_and_takes_defaults():
    workload = files.read("in/net.csv", CSV.encode(), Defaults(dtype="float16", op="all"))
    assert workload.name == "net"
    summary = [(x.name, x.count, x.problems[0].dtype, len(x.problems)) for x in workload.layers]
    assert summary == [("stem", 1, "bfloat16", 3), ("block", 4, "float16", 3)]


@pytest.mark.parametrize(
    "content",
    [
        json.dumps({"problems": KEYS}),
        json.dumps(KEYS, indent=1).encode("utf-8-sig"),
        json.dumps({"name": "n", "layers": KEYS}).encode("utf-16"),
        "\n".join(map(json.dumps, KEYS)),
    ],
)
def test_json_in_its_usual_forms(content):
    assert keys("shapes.json", content) == KEYS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", f"title\n\n{CSV}\nx,1x3x8x8,4x5x3x3", "a.csv: line 7: filter: takes 5 channels"),
        ("a.csv", "input,filter\n8x56x56x64,64x64x3x3", r"line 2: input: .*\(NHWC\) order"),
        ("a.csv", "input,filter\n1,3,8,8,4,3,3,3", "line 2: column 3: .* 8x64x56x56"),
        ("a.csv", "input,filter,strides\n1x3x8,4x3x3,2", "line 1: strides: unknown column"),
        ("a.csv", "input,filter,Input\n", "line 1: input: two columns"),
        ("a.csv", "input,filter,count\n1x3x8,4x3x3,1.000", "line 2: count: '1.000' is ambiguous"),
        ("a.csv", 'input,filter,name\n1x3x8,4x3x3,"a\n1x3x9,4x3x3,b', "line 2: name: .* quote"),
        ("a.csv", "n,c,h,w\n1,2,3,4", "no line has the columns `input` and `filter`"),
        ("a.csv", "input,filter\n", "problems: there are none"),
        ("a.xlsx", b"PK\x03\x04", "save a spreadsheet as CSV"),
        ("a.json", '{\n"input": [1,\n}', "a.json: line 3: is not valid JSON"),
        ("a.json", '{"input": "1x3x8", "input": "1x3x9"}', "input: is given twice"),
        ("a.json", f'"{KEYS[0]}"\n\n{{"input": "1x3x8"}}', "line 3: filter"),
        pytest.param("a.json", "[" * 100_000, "nests too deeply", id="deep"),
        ("a.onnx", "not a model", "is not valid ONNX"),
        ("notes", "Dear reader", "line 1: 'Dear': is not a benchdnn descriptor"),
    ],
)
def test_a_bad_file_is_reported_with_its_line_and_cause(name, content, message):
    with pytest.raises(InvalidProblem, match=message):
        keys(name, content)


def test_load_takes_a_path_or_a_shipped_name(tmp_path):
    (tmp_path / "a.csv").write_text(CSV)
    assert [problem.key for problem in files.load(tmp_path / "a.csv").problems] == KEYS
    assert len(files.load("resnet50").problems) == 68
    with pytest.raises(InvalidProblem, match=r"neither a file nor a shipped network .*resnet50"):
        files.load("resnet51")


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(2**36)
    with pytest.raises(InvalidProblem, match="larger than 16 MiB"):
        files.load(tmp_path / "huge.csv")


SAMPLES = {
    "a.csv": CSV,
    "a.json": json.dumps(
        {"layers": [{"input": [1, 3, 8], "filter": "4x3x3", "padding": [[1, 0]]}]}
    ),
    "shapes": 'g2mb1ic4ih8oc4oh4kh3sh2dh1n"a*2" # b\nic4ih3oc5',
}


@settings(derandomize=True, max_examples=400, deadline=None)
@given(
    st.sampled_from(sorted(SAMPLES)), st.integers(0, 150), st.integers(0, 8), st.binary(max_size=4)
)
def test_a_damaged_file_is_read_or_refused_but_never_crashes(name, start, length, patch):
    data = SAMPLES[name].encode()
    try:
        assert keys(name, data[:start] + patch + data[start + length :])
    except InvalidProblem as error:
        assert error.field.startswith(name)
