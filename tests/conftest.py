import os

import pytest
import torch
from support import corpus, tiny_model, write_jsonl

from mindling.model.folder import save_model
from mindling.tokenizer.bpe import Tokenizer


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """Keep caches and trackers away from the user's own, and leave each test worker one core."""
    os.environ["MINDLING_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
    os.environ.pop("WANDB_API_KEY", None)
    torch.set_num_threads(1)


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
