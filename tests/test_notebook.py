"""Both notebooks run from top to bottom in a real kernel. Only their data and the length of their runs are replaced."""

import json
import signal
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import gguf
import nbformat
import pytest
from hub_server import Repository
from modelscope_server import loopback_modelscope
from nbclient import NotebookClient
from runs import Process, events, flags
from support import ROOT, corpus

ENGLISH, CHINESE = (ROOT / "docs" / name for name in ("notebook.ipynb", "notebook.zh-CN.ipynb"))
SHORT = {"max_steps": 6, "batch_size": 2, "max_seq_len": 96, "num_threads": 1}


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def is_settings(cell):
    return "parameters" in cell.metadata.get("tags", ())


def execute(file, folder, **settings):
    """Returns all that the cells have shown."""
    notebook = nbformat.read(file, as_version=4)
    (cell,) = filter(is_settings, notebook.cells)
    cell.source += "".join(f"\n{name} = {value!r}" for name, value in settings.items())
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": folder}}).execute()
    return json.dumps([cell.outputs for cell in code_cells(notebook)], ensure_ascii=False)


def assert_it_went_the_whole_way(shown, work):
    for sign in ("image/png", "writing-mode", "pair_accuracy: ", "torch finds no GPU"):
        assert sign in shown
    assert (work / "chat-hf" / "model.safetensors").is_file()
    assert "tokenizer.chat_template" in gguf.GGUFReader(work / "gguf" / "chat.gguf").fields


def test_both_have_the_same_code_and_no_stored_output():
    english, chinese = (nbformat.read(file, as_version=4) for file in (ENGLISH, CHINESE))
    for notebook in (english, chinese):
        nbformat.validate(notebook)
        assert not any(cell.outputs for cell in code_cells(notebook))
    for ours, theirs in zip(code_cells(english), code_cells(chinese), strict=True):
        assert ours.source == theirs.source or is_settings(ours)


@pytest.mark.slow
def test_the_english_notebook_downloads_its_text_and_goes_on_after_a_disconnect(tmp_path):
    work, text = tmp_path / "runs" / "notebook", tmp_path / "input.txt"
    text.write_text("\n\n".join(corpus(400)), encoding="utf-8")
    before = flags(data_path=text, out_dir=work / "base", save_interval=1, **SHORT)
    Process(["pretrain", *before], kill_at=4).wait(code=-signal.SIGKILL)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/input.txt"
        shown = execute(ENGLISH, tmp_path, TEXT=address, PRETRAIN=SHORT, SFT=SHORT)
        server.shutdown()
    assert events(work / "base") == ["resume"]
    assert_it_went_the_whole_way(shown, work)


@pytest.mark.slow
def test_the_chinese_notebook_gets_its_data_from_modelscope(tmp_path, monkeypatch):
    texts = corpus(400)
    chats = [[{"role": "user", "content": text[:8]}, {"role": "assistant", "content": text}] for text in texts]
    rows = {
        "pretrain_t2t_mini.jsonl": [{"text": text} for text in texts],
        "sft_t2t_mini.jsonl": [{"conversations": chat} for chat in chats],
    }
    files = {name: "\n".join(map(json.dumps, own)).encode() for name, own in rows.items()}
    with loopback_modelscope(tmp_path) as server:
        server.repositories["gongjy/minimind_dataset"] = Repository(files=files)
        for name, value in server.environment().items():
            monkeypatch.setenv(name, value)
        shown = execute(CHINESE, tmp_path, PRETRAIN=SHORT, SFT=SHORT)
    assert_it_went_the_whole_way(shown, tmp_path / "runs" / "notebook-zh")
