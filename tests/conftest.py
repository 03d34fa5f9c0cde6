import gc
import os
from contextlib import closing

import cards  # First, since it hides the GPUs before torch looks for them.
import pytest
import torch
from card_server import Card
from parrot import save_parrot
from reading import Inspector
from runs import SHAPE, SMALL, flags, leave_curves_blank
from support import corpus, tiny_model, write_jsonl

from mindling.model.folder import save_model
from mindling.tokenizer.bpe import Tokenizer


def pytest_collection():
    gc.disable()  # Imports leave little garbage, and searching for it would take a fifth of their time.


def pytest_collection_finish():
    gc.freeze()  # Or each gc.collect() would search everything that the tests have imported.
    gc.enable()
    leave_curves_blank()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := cards.why_no_card()):
        pytest.skip(reason)


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """Keep caches and trackers away from the user's own, and leave each test worker one core."""
    os.environ["MINDLING_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
    os.environ.pop("WANDB_API_KEY", None)
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def card():
    with closing(Card(cards.environment_with_a_card())) as card:
        yield card


@pytest.fixture(scope="session")
def tokenizer():
    return Tokenizer.train(corpus(400), 400)


@pytest.fixture(scope="session")
def base_model(tmp_path_factory, tokenizer):
    """A model folder with small random weights. It serves as a `--tokenizer` too."""
    folder = tmp_path_factory.mktemp("base")
    save_model(folder, tiny_model(tokenizer.vocab_size), tokenizer)
    return folder


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("data") / "text.jsonl", [{"text": text} for text in corpus(400)])


@pytest.fixture(scope="session")
def command(tmp_path_factory, base_model, text_file):
    """Builds the words of a very small training command, for any stage."""
    folder, texts = tmp_path_factory.mktemp("stages"), corpus(300, seed=1, longest=6)

    def chat(question, answer):
        return [{"role": "user", "content": question[:12]}, {"role": "assistant", "content": answer}]

    chats = write_jsonl(folder / "chats.jsonl", [{"conversations": chat(text, text)} for text in texts])
    pairs = [{"chosen": chat(text, text), "rejected": chat(text, "old old")} for text in texts[:100]]
    inputs = {
        "pretrain": {"data_path": text_file, "tokenizer": base_model, **SHAPE},
        "sft": {"data_path": chats, "model": base_model},
        "dpo": {"data_path": write_jsonl(folder / "pairs.jsonl", pairs), "model": base_model},
    }

    def build(out_dir, stage="pretrain", **options):
        return [stage, *flags(**SMALL | inputs[stage] | {"out_dir": out_dir} | options)]

    return build


@pytest.fixture(scope="session")
def inspector(base_model, tokenizer):
    return Inspector(base_model, tokenizer)


@pytest.fixture(scope="session")
def parrot(tmp_path_factory, tokenizer):
    return save_parrot(tmp_path_factory.mktemp("models") / "parrot", tokenizer)
