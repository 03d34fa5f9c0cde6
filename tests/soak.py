"""Kill a run at random moments, many times, and compare it with an unbroken one: `python tests/soak.py [KILLS]`."""

import random
import signal
import sys
import tempfile
import time
from pathlib import Path

from runs import SHAPE, SMALL, Process, assert_same_run, events, flags, saved_steps
from support import corpus, write_jsonl


def main(wanted_kills):
    folder, rng = Path(tempfile.mkdtemp()), random.Random(0)
    data = write_jsonl(folder / "text.jsonl", [{"text": text} for text in corpus(600)])
    settings = SMALL | SHAPE | {"data_path": data, "vocab_size": 350, "dtype": "float16", "loss_scale_interval": 10}

    def command(name):
        length = {"max_steps": 25 * wanted_kills, "save_interval": 3, "eval_interval": 50}
        return ["pretrain", *flags(**settings, **length, out_dir=folder / name, resume=True)]

    Process(command("whole")).wait()
    kills = in_saves = 0
    while True:
        process, step = Process(command("broken")), max(saved_steps(folder / "broken"), default=0)
        # Most kills wait for some progress, so that they fall into training and saving, and not only into start-up.
        wait_for_progress = rng.random() < 0.8
        while (
            wait_for_progress and process.process.is_alive() and max(saved_steps(folder / "broken"), default=0) <= step
        ):
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 0.4))
        process.process.kill()
        if (code := process.wait(code=None).code) == 0:
            break
        assert code == -signal.SIGKILL
        kills += 1
        in_saves += any((folder / "broken/checkpoints").glob(".step-*"))
    assert_same_run(folder / "broken", folder / "whole")
    assert kills >= wanted_kills
    overflows = events(folder / "whole").count("overflow")
    print(f"{kills} kills, {in_saves} of them during a save, {overflows} overflows: equal, bit for bit.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 30)
