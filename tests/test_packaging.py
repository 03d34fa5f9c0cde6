import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from importlib.machinery import PathFinder

import pytest
from packaging.requirements import Requirement
from support import ROOT, contents

from mindling.cli import COMMANDS
from mindling.commands.serve import EXTRA


def run(*words, **settings):
    result = subprocess.run([str(word) for word in words], capture_output=True, text=True, **settings)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_install_holds_only_mindling_and_trains_outside_the_checkout(tmp_path, command, route):
    source, site, pip = tmp_path / "source", tmp_path / "site", [sys.executable, "-m", "pip"]
    leftovers = shutil.ignore_patterns(".*", "runs", "build", "dist", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, source, symlinks=True, ignore=leftovers)
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    if route == "wheel":
        run(*pip, "wheel", *offline, "--wheel-dir", tmp_path, source)
        (package,) = tmp_path.glob("*.whl")
    else:
        for words in (["init"], ["add", "."], ["commit", "-m", "Test"]):
            run("git", "-c", "user.name=Test", "-c", "user.email=test@example.com", *words, cwd=source)
        package = f"git+{source.as_uri()}"
    run(*pip, "install", *offline, "--no-compile", "--target", site, package)
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"mindling", "bin"}
    page = "mindling/serve/page"
    assert contents(site / page) == contents(source / page) != {}
    for folder in ("train", "model", "tokenizer", "accelerate_configs"):
        files = {path.relative_to(source) for path in (source / folder).rglob("*.*")}
        assert {path.relative_to(site / "mindling") for path in (site / "mindling" / folder).rglob("*.*")} == files

    if route == "git":  # It has the same files as the wheel.
        return
    # -S leaves out the editable install, so nothing can come from the checkout.
    paths = os.pathsep.join([str(site), sysconfig.get_path("purelib")])
    words = [
        sys.executable,
        "-S",
        "-X",
        "importtime",
        "-m",
        "mindling.train.pretrain",
        *command("run", max_steps=1)[1:],
    ]
    result = run(*words, cwd=tmp_path, env=os.environ | {"PYTHONPATH": paths})
    assert (tmp_path / "run/model/model.safetensors").exists()
    assert "transformers" not in {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_the_accepted_versions_hold_the_tested_ones_and_no_tokenizers_without_trainers():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    accepted = {each.name: each.specifier for each in map(Requirement, declared)}
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    tested = dict(line.partition(";")[0].split("==") for line in lines if "==" in line)
    assert {name for name, version in tested.items() if version in accepted[name]} == accepted.keys()
    assert "1.0.0" not in accepted["tokenizers"]


def test_the_server_imports_only_what_its_extra_installs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extra = {each.name: each.specifier for each in map(Requirement, project["optional-dependencies"]["serve"])}
    lines = (ROOT / "requirements-serve.txt").read_text().splitlines()
    tested = dict(line.split("==") for line in lines if "==" in line)
    assert {name for name, version in tested.items() if version in extra[name]} == extra.keys() == set(EXTRA)
    sources = [*(ROOT / "mindling/serve").glob("*.py"), ROOT / "mindling/commands/serve.py"]
    imported = {name for path in sources for name in re.findall(r"(?m)^ *(?:from|import) (\w+)", path.read_text())}
    declared = {"mindling", *extra, *(Requirement(each).name for each in project["dependencies"])}
    assert extra.keys() <= imported - sys.stdlib_module_names <= declared


def test_no_file_in_train_hides_a_module():
    """`train/` is first on the path under `accelerate launch`."""
    names = {path.stem for path in (ROOT / "train").iterdir() if not path.name.startswith("__")}
    elsewhere = [path for path in sys.path if not path.endswith("tests")]
    assert not {name for name in names if name in sys.stdlib_module_names or PathFinder.find_spec(name, elsewhere)}


HELP_OF_EACH = """
import contextlib, sys
from mindling.cli import COMMANDS, main
for name in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
    assert "torch" not in sys.modules, name
"""


def test_help_needs_no_torch():
    out = run(sys.executable, "-c", HELP_OF_EACH).stdout
    assert [name for name in COMMANDS if f"mindling {name}" not in out] == []
