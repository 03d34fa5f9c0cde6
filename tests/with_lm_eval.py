"""Score files of minimal pairs by lm-eval's own tasks: `python with_lm_eval.py MODEL OUT TASK=FILE...`.

Only the place of the data is changed. OUT gets each task's accuracy, and each pair's two log-probabilities.
"""

import json
import sys
from pathlib import Path

import lm_eval
import yaml
from lm_eval.api.task import ConfigurableTask
from lm_eval.evaluator import evaluate
from lm_eval.models.huggingface import HFLM

model, out, *named_files = sys.argv[1:]
tasks = {}
for name, file in (each.split("=", 1) for each in named_files):
    template = Path(lm_eval.__file__).parent / "tasks" / name / "_template_yaml"
    local = {"task": name, "dataset_path": "json", "dataset_kwargs": {"data_files": file}}
    tasks[name] = ConfigurableTask(config=yaml.safe_load(template.read_text()) | local)
found = evaluate(HFLM(model, device="cpu", dtype="float32", batch_size=16), tasks, bootstrap_iters=0)
scores = {
    name: {
        "accuracy": found["results"][name]["acc,none"],
        "logprobs": [[side[0] for side in sample["filtered_resps"]] for sample in found["samples"][name]],
    }
    for name in tasks
}
Path(out).write_text(json.dumps(scores))
