"""What a server does once, instead of each process that is forked from it. None of it may start a thread."""

import gc
import importlib

gc.disable()  # Imports leave little garbage, and searching for it would take a fifth of their time.
MODULES = ["runs", "torch._dynamo", "mindling.train.run.main", "accelerate.commands.launch", "matplotlib.figure"]
for name in [*MODULES, "mindling.commands.run", "mindling.serve.app", "uvicorn"]:
    importlib.import_module(name)
for stage in ("pretrain", "sft", "dpo", "distill", "grpo"):
    importlib.import_module(f"mindling.train.{stage}")
    importlib.import_module("support").mindling(stage, "--no_such_flag", code=2)  # The parser keeps what it has built.
gc.freeze()  # A child that searched all this would also have to copy it.
gc.enable()
