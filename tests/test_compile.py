import pytest
import torch
from runs import ROUNDING, assert_same_run
from support import mindling
from torch._dynamo.utils import counters
from torch._inductor import config

from mindling.train.hardware import fast_path
from mindling.train.loop import TrainingLoop


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "as_on_a_gpu"),
    [({"batch_size": 1, "max_steps": 30, "dropout": 0.1}, False), ({"stage": "dpo", "max_steps": 6}, True)],
    ids=["one row or several", "fixed shapes"],
)
def test_compiling_changes_nothing_and_ends_before_the_clock_starts(
    tmp_path, command, monkeypatch, options, as_on_a_gpu
):
    options = options | {"max_seq_len": 96, "eval_interval": 3}
    mindling(*command(tmp_path / "plain", **options))
    run, set_stance = TrainingLoop.run, torch.compiler.set_stance

    def run_strictly(loop):
        """A micro-batch that was not prepared for would run uncompiled. Here it fails instead."""
        assert counters["stats"]["unique_graphs"] == 4  # The block and the loss, each in two cases.
        monkeypatch.setattr(torch.compiler, "set_stance", lambda _: set_stance("fail_on_recompile"))
        run(loop)

    monkeypatch.setattr(TrainingLoop, "run", run_strictly)
    monkeypatch.setattr(fast_path, "wants_fixed_shapes", lambda device: as_on_a_gpu)
    assert "Compiled in" in mindling(*command(tmp_path / "compiled", compile=True, **options)).err
    assert_same_run(tmp_path / "compiled", tmp_path / "plain", tolerance=ROUNDING)


def test_without_a_compiler_training_goes_on_with_a_note(tmp_path, command):
    mindling(*command(tmp_path / "plain", max_steps=2))
    with config.patch({"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}):
        assert "without compiling" in mindling(*command(tmp_path / "run", compile=True, max_steps=2)).err
    assert_same_run(tmp_path / "run", tmp_path / "plain")
