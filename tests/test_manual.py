"""The manual stays true: its links lead somewhere, its commands parse, and its Python runs."""

import hashlib
import importlib
import re
import runpy
import shlex
from urllib.parse import unquote

import pytest
from accelerate.commands.launch import launch_command_parser
from markdown_it import MarkdownIt
from runs import fork_launcher, plotted, rows
from support import ROOT

from mindling.exchange.model_card import model_card
from mindling.model.folder import load_model
from mindling.program import parse_flags

PAGES = sorted([*ROOT.glob("README*.md"), *ROOT.glob("docs/*.md")])
WRITER = runpy.run_path(str(ROOT / "docs" / "write_options.py"))
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def tokens(page):
    blocks = MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))
    return [token for block in blocks for token in [block, *(block.children or [])]]


def anchors(page):
    found = tokens(page)
    headings = [found[index + 1].content for index, token in enumerate(found) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    targets = [token.attrs.get("href") or token.attrs.get("src") for token in tokens(page)]
    return [target for target in targets if target and "://" not in target]


def commands(page):
    """Those in code blocks. One inside a sentence may leave its required flags out."""
    text = "\n".join(token.content for token in tokens(page) if token.type == "fence").replace("\\\n", " ")
    lines = re.findall(r"^(?:mindling|accelerate launch|python -m benchmarks\.).*", text, flags=re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def program(name):
    (only,) = [token.content for token in tokens(ROOT / "docs" / name) if token.info == "python"]
    return only


def parse(words):
    if words[0] == "python":
        return parse_flags(importlib.import_module(words[2]).Options, words[3:], words[2]) if words[3:] else None
    name, *flags = words[1:]
    if words[0] == "accelerate":
        launch = launch_command_parser().parse_args(flags)
        assert (ROOT / launch.training_script).is_file()
        assert launch.config_file is None or (ROOT / launch.config_file).is_file()
        name, flags = (ROOT / launch.training_script).stem, launch.training_script_args
    return parse_flags(WRITER["options_of"](name), flags, name)


def test_the_options_page_is_up_to_date():
    assert WRITER["PAGE"].read_text(encoding="utf-8") == WRITER["page"](), "run python docs/write_options.py"


@each_page
def test_links_resolve(page):
    for link in links(page):
        file, _, anchor = unquote(link).partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@each_page
def test_commands_parse(page, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)  # The benchmarks are not installed.
    for words in commands(page):
        parse(words)


def test_a_wrong_command_would_be_noticed():
    with pytest.raises(SystemExit):
        parse(["accelerate", "launch", "train/sft.py", "--preset", "tiny"])


def test_both_readmes_give_the_same_commands_and_list_every_page():
    english, chinese = ROOT / "README.md", ROOT / "README.zh-CN.md"
    assert [words[:3] for words in commands(english)] == [words[:3] for words in commands(chinese)] != []
    for readme in (english, chinese):
        assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} <= set(links(readme))


@pytest.mark.parametrize("chinese", sorted(ROOT.glob("docs/*.zh-CN.md")), ids=lambda page: page.name)
def test_a_translation_has_the_sections_tables_and_commands_of_its_page(chinese):
    def outline(page):
        return [token.tag for token in tokens(page) if token.type in ("heading_open", "tr_open", "fence")]

    english = chinese.with_name(chinese.name.replace(".zh-CN", ""))
    assert outline(chinese) == outline(english)
    assert [words[:3] for words in commands(chinese)] == [words[:3] for words in commands(english)]


def test_the_python_example_runs(tmp_path, text_file, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.jsonl").write_bytes(text_file.read_bytes())
    quick = program("python.md").replace("max_steps=100", "max_steps=2, batch_size=1")
    exec(quick.replace("Sampling(", "Sampling(seed=0, "), {})  # Some draws end the text at its first token.
    assert capsys.readouterr().out.strip()
    assert len(list(tmp_path.glob("runs/*/model/model.safetensors"))) == 1


def test_the_new_stage_of_the_manual_works_as_it_is_written(tmp_path, base_model):
    (tmp_path / "calm.py").write_text(program("architecture.md"))
    words = ["--model", base_model, "--out_dir", tmp_path / "run", "--max_steps", 4, "--penalty", 0.5]
    said = fork_launcher(None, words, script=tmp_path / "calm.py").wait().err
    assert re.search(r"step 4: held-out loss [\d.]+, squared logit [\d.]+", said)
    assert rows(tmp_path / "run", "logit_size")
    assert "Held-out squared logit" in plotted(tmp_path / "run")
    assert "squared logit" in model_card(load_model(tmp_path / "run"), "ada/calm", has_curves=False)


def test_the_new_stage_of_the_first_release_still_works(tmp_path, base_model, monkeypatch):
    """That manual's stage did not call `with_settings`. If today's changes further, keep the old text in a file."""
    released = program("architecture.md").replace("    options = with_settings(options)\n", "")
    released = released.replace(", with_settings", "")
    assert hashlib.sha256(released.encode()).hexdigest().startswith("a339ea5008ab3849")
    (tmp_path / "released_calm.py").write_text(released)
    monkeypatch.syspath_prepend(tmp_path)
    words = ["--model", base_model, "--out_dir", tmp_path / "run", "--max_steps", 2, "--penalty", 0.5]
    importlib.import_module("released_calm").main([str(word) for word in words])
    assert rows(tmp_path / "run", "logit_size")
