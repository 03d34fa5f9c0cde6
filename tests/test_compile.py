import torch
from runs import assert_same_run
from support import mindling
from torch._dynamo.utils import counters
from torch._inductor import config


def test_compiling_changes_nothing_and_happens_a_bounded_number_of_times(tmp_path, command):
    options = {"epochs": 1, "batch_size": 8, "max_seq_len": 96, "num_hidden_layers": 2, "eval_interval": 3}
    mindling(*command(tmp_path / "plain", **options))
    torch.compiler.reset()
    counters.clear()
    assert "Compiled in" in mindling(*command(tmp_path / "compiled", compile=True, **options)).err
    assert counters["stats"]["unique_graphs"] == 2  # One tries the compiler, and one is the block.
    assert_same_run(tmp_path / "compiled", tmp_path / "plain", tolerance=1e-4)


def test_without_a_compiler_training_goes_on_with_a_note(tmp_path, command):
    torch.compiler.reset()
    with config.patch({"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}):
        assert "without compiling" in mindling(*command(tmp_path, compile=True, max_steps=1)).err
