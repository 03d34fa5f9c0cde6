"""Files as people have them, through `mindling inspect`."""

import bz2
import codecs
import gzip
import json
import lzma
import os
import subprocess
import sys
import threading
import tracemalloc
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import ClassVar
from urllib.parse import unquote, urlparse

import datasets
import pandas
import pyarrow
import pyarrow.parquet
import pytest
import xxhash
import zstandard
from runs import column
from support import corpus, mindling, write_jsonl

from mindling.train.data.convert.output import MAX_ROW_BYTES

TEXTS = ["你好，世界。今天很好。", "café, and\u2028a line", "123", "true", "2020-01-01", 'say "hi" \\ [{', "the end"]
LENIENT = ("--max_skipped", 1)
ROWS = [{"text": text} for text in TEXTS]


def jsonl(rows=ROWS, end="\n", **style):
    return "".join(json.dumps(row, **{"ensure_ascii": False} | style) + end for row in rows)


def parquet(**columns):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table(columns), sink)
    return sink.getvalue().to_pybytes()


CLEAN = jsonl().encode()
FORMS = {
    "escaped.jsonl": jsonl(ensure_ascii=True).encode(),
    "array.json": json.dumps(ROWS).encode(),
    "indented.json": json.dumps(ROWS, indent=2, ensure_ascii=False).encode("utf-8-sig"),
    "row per line.json": ("[\r\n" + jsonl(end=",\r\n")[:-3] + "\r\n]").encode(),
    "indented objects.jsonl": jsonl(indent=2).encode(),
    "lines.txt": "\n".join(TEXTS).encode(),
    "notepad.txt": "\r\n\r\n".join(TEXTS).encode("utf-16"),
    "table.parquet": parquet(text=TEXTS, image=[b"\xff"] * 7, day=pyarrow.array([2**30] * 7, pyarrow.date32())),
    "a.jsonl.gz": gzip.compress(CLEAN[:50]) + gzip.compress(CLEAN[50:]),
    "a.jsonl.zst": zstandard.compress(CLEAN[:50]) + zstandard.compress(CLEAN[50:]),
    "a.jsonl.bz2": bz2.compress(CLEAN),
    "a.jsonl.xz": lzma.compress(CLEAN),
    "array utf16.json.gz": gzip.compress(json.dumps(ROWS, ensure_ascii=False).encode("utf-16")),
    "really gzip.jsonl": gzip.compress(CLEAN),
    "really plain.jsonl.gz": CLEAN,
    "really jsonl.txt": CLEAN,
    "really jsonl.json": CLEAN,
    "really array.jsonl": json.dumps(ROWS).encode(),
    "wrapped.json": json.dumps({"about": {"tags": ["a"]}, "rows": ROWS, "more": [{}]}).encode(),
    "content.jsonl": jsonl([{"id": 1, "title": "A title", "content": text} for text in TEXTS]).encode(),
    "nan.json": json.dumps([row | {"score": float("nan")} for row in ROWS], indent=1).encode(),
    **{
        f"pandas {orient}.json": pandas.DataFrame(ROWS).to_json(orient=orient, indent=indent).encode()
        for orient, indent in [("columns", 0), ("index", 2), ("split", 0), ("table", 0)]
    },
    "[1].jsonl.gz": gzip.compress(CLEAN),
    "strings.json": json.dumps(TEXTS).encode(),
    "cat.jsonl": jsonl(ROWS[:3]).encode("utf-8-sig") + jsonl(ROWS[3:]).encode("utf-8-sig"),
    "utf16.jsonl": jsonl(end="\r\n").encode("utf-16"),
    "utf16be.jsonl": codecs.BOM_UTF16_BE + jsonl().encode("utf-16-be"),
    "crlf.jsonl": jsonl(end="\r\n").encode(),
    "cr.jsonl": jsonl(end="\r").encode(),
    "blank lines.jsonl": b"\n\n" + jsonl(end="\n \n").encode(),
    "no last newline.jsonl": CLEAN[:-1],
    "extra.jsonl": jsonl([row | {"x": [1, "a", None, {}, [2]][i % 5]} for i, row in enumerate(ROWS)]).encode(),
    "case.jsonl": jsonl([{"Text": text} for text in TEXTS]).encode(),
    "数据 [1] (copy).jsonl": CLEAN,
}


@pytest.fixture
def inspect(tmp_path, base_model):
    def run(content, *flags, name="data.jsonl", code=0):
        paths = content if isinstance(content, list) else [tmp_path / name]
        if not isinstance(content, list):
            paths[0].write_bytes(content.encode() if isinstance(content, str) else content)
        words = ["--tokenizer", base_model, "--stage", "pretrain", "--show", 99, "--json", *flags]
        result = mindling("inspect", "--data_path", *paths, *words, code=code)
        return result.err if code else result.json()

    return run


def ids(report):
    return [example["ids"] for example in report["shown"]]


@pytest.fixture
def expected(tokenizer):
    return [[1, *tokenizer.encode(text), 2] for text in TEXTS]


@pytest.mark.parametrize("name", FORMS)
def test_ordinary_files_give_the_tokens_of_clean_ones(inspect, expected, name):
    report = inspect(FORMS[name], name=name)
    assert (ids(report), report["rows"], report["bad_rows"]) == (expected, 7, 0)


def test_files_folders_and_globs(inspect, expected, tmp_path):
    (tmp_path / "d/sub").mkdir(parents=True)
    first, second = write_jsonl(tmp_path / "d/a.jsonl", ROWS[:3]), write_jsonl(tmp_path / "d/sub/b.jsonl", ROWS[3:])
    for stray in ("README.md", ".hidden.jsonl"):
        (tmp_path / "d" / stray).write_text("not data")
    for paths in ([first, second], [tmp_path / "d"], [tmp_path / "d/**/*.jsonl"], [first, tmp_path / "d"]):
        assert ids(inspect(paths)) == expected
    write_jsonl(tmp_path / "y1.jsonl", ROWS[:1])
    assert ids(inspect(CLEAN, name="y[1].jsonl")) == expected


def test_an_edited_file_is_converted_again(inspect):
    assert ids(inspect('[{"text": "cat"}]')) != ids(inspect('[{"text": "dog"}]'))


def test_text_units(inspect, tokenizer):
    content = "one\r\ntwo\r\n\r\n\r\nthree\r\n"
    for unit, texts in {"line": "one|two|three", "paragraph": "one\ntwo|three", "file": "one\ntwo\n\n\nthree"}.items():
        assert "|".join(map(tokenizer.decode, ids(inspect(content, "--text_unit", unit, name="a.txt")))) == texts


@pytest.mark.parametrize(("encoding", "texts"), [("gb18030", TEXTS), ("cp1252", ["plain", "café “x”", "more"])])
def test_an_uncertain_encoding_is_refused_with_the_flag(inspect, tokenizer, tmp_path, encoding, texts):
    content = jsonl([{"text": text} for text in texts]).encode(encoding)
    assert "is not UTF-8. As " in inspect(content, code=2)
    beside = write_jsonl(tmp_path / "utf8.jsonl", ROWS)
    report = inspect([tmp_path / "data.jsonl", beside], "--encoding", encoding)
    assert [tokenizer.decode(example) for example in ids(report)] == texts + TEXTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", jsonl([{"lyrics": "x", "id": 1}]), "--columns text=lyrics"),
        ("a.jsonl", jsonl([{"conversations": [{"role": "user", "content": "x"}]}]), "is a chat"),
        ("a.jsonl", jsonl([{"chosen": "a", "rejected": "b"}]), "preference pair"),
        ("a.jsonl", jsonl([{"text": {"a": 1}}]), "'text' is an object"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
        ("a.jsonl", "<!DOCTYPE html>\n<html>", "web page"),
        ("a.jsonl", jsonl().encode("utf-16-le"), "--encoding utf-16-le"),
        ("a.jsonl", "{'text': 'a'}\n" * 5 + jsonl(ROWS[:1]), "5 of the 6 rows"),
        ("a.gz", gzip.compress(CLEAN)[:-4], "truncated"),
        ("a.zst", zstandard.compress(CLEAN * 999)[:-4], "truncated"),
        ("a.xz", lzma.compress(CLEAN)[:-4], "truncated"),
        ("a.parquet", FORMS["table.parquet"][:-9], "truncated"),
        ("a.json", json.dumps(ROWS)[:-1], "cut off"),
        ("a.json", "[]", "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_a_wrong_file_is_named_for_what_it_is(inspect, name, content, message):
    for _ in range(2):  # A failed conversion must not be cached as a whole one.
        assert message in inspect(content, name=name, code=2)


def test_text_key(inspect, expected):
    assert ids(inspect(jsonl([{"Body": text, "text": 1} for text in TEXTS]), "--text_key", "body")) == expected


@pytest.mark.parametrize("spelling", ["<s>{}</s>", "<|im_start|>{}<|im_end|>", "{}<|im_end|>"])
def test_markers_give_one_start_and_one_end_for_each_snippet(inspect, expected, spelling):
    rows = [{"text": spelling.format(TEXTS[0])}, {"text": " ".join(map(spelling.format, TEXTS[1:3]))}]
    report = inspect(jsonl(rows))
    assert ids(report) == [expected[0], expected[1] + expected[2]]
    assert report["spellings"] == {f"text with markers {spelling.format('...')}": 2}


@pytest.mark.parametrize("text", ["the <s> tag and </s> too", "<s> opens", "we end with <|im_end|> here", "a </s>"])
def test_a_mentioned_marker_stays_text(inspect, tokenizer, text):
    (example,) = ids(inspect(jsonl([{"text": text}])))
    assert tokenizer.decode(example[1:-1]) == text


BAD = [b'{"text": "a', b'{"text": null}', b'{"text": 5}', b'{"text": "\\ud83d"}', b'{"text": "\xff"}', b"[" * 99999]


@pytest.mark.parametrize("wrap", [bytes, gzip.compress])
def test_bad_rows_cost_only_themselves(inspect, expected, tmp_path, wrap):
    good = CLEAN.splitlines()
    lines = [b"", *(line for pair in zip(good, BAD, strict=False) for line in pair), good[6], *good]
    content = wrap(b"\n".join([*lines, '{"text": "你'.encode()[:-1]]))
    report = inspect(content, *LENIENT)
    assert ids(report) == expected * 2
    assert [problem["line"] for problem in report["problems"]] == [3, 5, 7, 9, 11, 13, 22]
    assert {problem["file"] for problem in report["problems"]} == {str(tmp_path / "data.jsonl")}
    assert (report["rows"], report["bad_rows"]) == (21, 7)
    assert "data.jsonl line 3:" in inspect(content, "--strict", code=2)


def test_a_bad_element_of_an_array_is_named_by_its_line(inspect):
    array = '\n[\n {"text": "a"},\n {\n  "text": 5\n },\n {"text": "b"}, null,\n {"text": "c"}\n]'
    report = inspect(array, *LENIENT)
    assert ([problem["line"] for problem in report["problems"]], report["examples"]) == ([4, 7], 3)
    assert "broken in line 5" in inspect(array.replace("5", "oops"), code=2)


@pytest.mark.parametrize(("name", "encoding"), [("a.txt", "gb18030"), ("a.txt", "utf-8"), ("a.csv", "gb18030")])
def test_one_bad_byte_is_refused_with_its_line(inspect, name, encoding):
    lines = [f"第{n}行，船离了岸，雾便合拢过来。\r\n".encode(encoding) for n in range(3000)]
    lines[2344] = b"\xff" + lines[2344]
    flags = ["--encoding", encoding]
    assert f"not {encoding.upper()} text in line 2345." in inspect(b"".join(lines), *flags, name=name, code=2)


def test_more_than_a_twentieth_of_the_rows_or_bytes_is_not_skipped_unasked(inspect):
    good, bad = [{"text": text} for text in corpus(38)], [{"text": 1}]
    assert inspect(jsonl(good + bad * 2))["bad_rows"] == 2
    assert "7% of the data's rows would be skipped" in (said := inspect(jsonl(good + bad * 3), code=2))
    assert inspect(jsonl(good + bad * 3), *said.rpartition("pass ")[2].strip().rstrip(".").split())["bad_rows"] == 3
    assert "of the data's bytes" in inspect(jsonl(good) + '{"text": "' + "cut off " * 99, code=2)


def test_lines_are_counted_far_into_a_file(inspect):
    rows = [{"text": "a" if index not in (5, 2500, 1200) else 0, "pad": "x" * 1000} for index in range(1, 3000)]
    assert [problem["line"] for problem in inspect(jsonl(rows))["problems"]] == [5, 1200, 2500]


def test_the_nesting_limit(inspect):
    report = inspect("".join(f'{{"text": "a", "x": {"[" * depth}{"]" * depth}}}\n' for depth in (1, 99, 100)), *LENIENT)
    assert [(problem["line"], "nested" in problem["reason"]) for problem in report["problems"]] == [(3, True)]


def test_a_5_mb_row_is_split_and_none_of_it_lost(inspect, tokenizer):
    text = " the green river" * 320_000
    report = inspect(jsonl([{"text": text}]))
    assert report["target_tokens"] == len(tokenizer.encode(" the green river")) * 320_000 + 1
    assert (report["split"], report["truncated"]) == (1, 0)


def test_a_row_over_the_limit_is_skipped_in_bounded_memory(inspect, expected, tmp_path):
    with (tmp_path / "huge.jsonl").open("wb") as file:
        file.writelines([CLEAN, b'{"text": "', *[b"a" * MAX_ROW_BYTES] * 6, b'"}\n', CLEAN])
    tracemalloc.start()
    report = inspect([tmp_path / "huge.jsonl"], *LENIENT)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    (tmp_path / "huge.jsonl").unlink()
    assert ids(report) == expected * 2
    assert [(problem["line"], "32 MiB" in problem["reason"]) for problem in report["problems"]] == [(8, True)]
    assert peak < 3 * MAX_ROW_BYTES


def test_training_refuses_a_mostly_unusable_file_and_strict_stops(tmp_path, command, text_file):
    broken = write_jsonl(tmp_path / "broken.jsonl", [{"text": "fine"}] * 30 + [{"text": None}] * 40)
    assert "broken.jsonl is mostly" in mindling(*command(tmp_path / "a", data_path=[text_file, broken]), code=2).err
    flawed = write_jsonl(tmp_path / "flawed.jsonl", [*({"text": text} for text in corpus(30)), {"text": 1}])
    assert "line 31" in mindling(*command(tmp_path / "a", data_path=flawed, strict=True), code=2).err
    mindling(*command(tmp_path / "a", data_path=flawed))
    assert column(tmp_path / "a", "loss")


def test_the_plain_report_highlights_what_is_trained(tmp_path, base_model):
    data = write_jsonl(tmp_path / "d.jsonl", ROWS)
    out = mindling("inspect", "--data_path", data, "--tokenizer", base_model, "--show", 1).out
    assert f"<|im_start|>[[{TEXTS[0]}<|im_end|>]]" in out
    assert "7 x text without markers" in out
    assert "if all were padded to --max_seq_len" in out


class DatasetHub(BaseHTTPRequestHandler):
    """As much of the Hub as reading a data set needs."""

    files: ClassVar = {
        "README.md": b"# Data",
        "a.jsonl": jsonl(ROWS[:3]).encode(),
        "test.jsonl": jsonl(ROWS[:1]).encode(),
        "b.gz": gzip.compress(jsonl(ROWS[3:]).encode()),
    }

    def do_GET(self):
        path = unquote(urlparse(self.path).path)
        entries = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in self.files.items()]
        if "/resolve/" in path:
            body = self.files.get(path.rpartition("/")[2])
        else:
            body = json.dumps(entries if "/tree/" in path else {"id": "me/data", "sha": "a" * 40}).encode()
        self.send_response(200 if body and "me/data" in path else 404)
        headers = {
            "Content-Length": len(body or b""),
            "X-Repo-Commit": "a" * 40,
            "ETag": xxhash.xxh64_hexdigest(body or b""),
        }
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body or b"" if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def test_hub_paths_and_chinese_names_in_an_ascii_locale(tmp_path, base_model, expected):
    server = ThreadingHTTPServer(("127.0.0.1", 0), DatasetHub)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_XET": "1"}
    locale = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    local = write_jsonl(tmp_path / "数据.jsonl", ROWS[:1])
    paths = ["hf://datasets/me/data/a.jsonl", "hf://datasets/me/data/*.gz", "me/data", local]
    words = [
        sys.executable,
        "-m",
        "mindling",
        "inspect",
        "--tokenizer",
        base_model,
        "--show",
        "9",
        "--data_path",
        *paths,
    ]
    result = subprocess.run(
        words, env=os.environ | hub | locale, capture_output=True, encoding="utf-8", errors="replace"
    )
    server.shutdown()
    assert result.returncode == 0, result.stderr
    assert "me/data/test.jsonl: a test split" in result.stdout
    assert [text in result.stdout for text in TEXTS] == [True] * 7
    assert f"8, with {sum(len(each) - 1 for each in [*expected, expected[0]])} trained tokens" in result.stdout


def test_a_first_line_in_brackets_does_not_make_a_file_an_array(inspect):
    assert inspect("[[Paris]] is a city.\nSo is Rome.", name="a.txt")["examples"] == 2
    assert inspect('["cut\n' + jsonl(), *LENIENT)["examples"] == 7


def test_reading_leaves_no_file_behind_for_each_pool(inspect, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    for count in (3, 5, 7):
        inspect(jsonl(ROWS[:count]))
    assert not list(tmp_path.glob("cache/*"))
