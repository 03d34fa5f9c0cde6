"""Random histories of one run. Whatever happens, each result that it has given and the user's files survive."""

import os
import shutil
import signal
import tempfile
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from runs import Process, saved_steps, train_with_faults

from mindling.manifest import find_damage
from mindling.model.folder import load_model

# For a longer search: HISTORIES=200 pytest tests/test_histories.py
EXAMPLES = int(os.environ.get("HISTORIES", "5"))
KILLS = st.sampled_from(
    [
        *({"kill_at": update} for update in (1, 3, 6)),
        *({"kill_in_save": save} for save in (1, 2, 3)),
        {"kill_before": ["prune", 2]},
        {"kill_before": ["discard_after", 2], "nan_at": [3]},
    ]
)
DIVERGENCES = st.sampled_from([{"nan_at": [2]}, {"nan_at": [3, 5, 6]}, {"nan_at": range(3, 99)}, {"blow_up_at": 2}])


def test_results_and_the_users_files_survive_any_history(command, tmp_path):
    seen = set()

    class History(RuleBasedStateMachine):
        @initialize(lora=st.booleans(), keep=st.integers(1, 3))
        def begin(self, lora, keep):
            self.run, self.length = Path(tempfile.mkdtemp(dir=tmp_path)), 6
            self.options = {"stage": "sft", "lora_rank": 2} if lora else {}
            self.options |= {"keep_checkpoints": keep, "save_interval": 2, "eval_interval": 3, "max_retries": 2}
            self.precious = set()
            self.go()

        def go(self, **plan):
            words = command(self.run, resume=True, max_steps=self.length, learning_rate=0.01, **self.options)
            kills = any(name.startswith("kill") for name in plan)
            result = Process(words, **plan).wait(code=None) if kills else train_with_faults(words, code=None, **plan)
            seen.add(result.code)
            assert "Traceback" not in result.err
            if result.code == 2:
                assert all(find_damage(folder) for folder in self.run.glob("checkpoints/step-*")), result.err
            else:
                assert result.code in ((0, 3, -signal.SIGKILL) if plan else (0,)), result.err
            if result.code == 0:
                assert load_model(self.run).stages[-1]["steps"] == self.length
                self.precious.add((self.run / "model/model.safetensors").read_bytes())

        @rule(more=st.integers(3, 7), plan=st.one_of(KILLS, DIVERGENCES, st.just({})))
        def extend(self, more, plan):
            self.length += more
            self.go(**plan)

        @rule(plan=st.one_of(st.just({}), KILLS, DIVERGENCES))
        def resume(self, plan):
            self.go(**plan)

        @precondition(lambda self: saved_steps(self.run))
        @rule(data=st.data())
        def damage(self, data):
            folder = max(self.run.glob("checkpoints/step-*"))
            file = data.draw(st.sampled_from(sorted(path for path in folder.rglob("*.*") if path.suffix != ".mine")))
            file.write_bytes(file.read_bytes() + b"\n!")

        @rule(data=st.data())
        def leave_a_file(self, data):
            folders = [
                self.run,
                *sorted(path for path in self.run.rglob("*") if path.is_dir() and "/." not in str(path)),
            ]
            note = f"note {len(self.precious)}".encode()
            (data.draw(st.sampled_from(folders)) / f"{len(self.precious)}.mine").write_bytes(note)
            self.precious.add(note)

        @invariant()
        def nothing_is_lost(self):
            files = [*self.run.rglob("*.mine"), *self.run.glob("model*/model.safetensors")]
            assert self.precious <= {file.read_bytes() for file in files}

        def teardown(self):
            shutil.rmtree(self.run)

    quick = settings(max_examples=EXAMPLES, stateful_step_count=9, derandomize=True, deadline=None, database=None)
    run_state_machine_as_test(History, settings=quick)
    assert seen >= {0, 3, -signal.SIGKILL}
