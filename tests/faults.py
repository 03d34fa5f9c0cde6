"""Faults for the training programs, patched in from outside. Updates are counted from 1 in each process."""

import json
import os
import resource
import signal
import sys
from concurrent.futures import wait
from itertools import count

import pytest
import torch
from recorder import CpuRecorder
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from mindling.cli import main
from mindling.train.checkpoint import files
from mindling.train.checkpoint.checkpointer import Checkpointer
from mindling.train.hardware import graphs
from mindling.train.objectives import next_token, preference
from mindling.train.update import WeightUpdater


def announced_exchange(group, bucket):
    print("gradients exchanged", flush=True)
    return allreduce_hook(group, bucket)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def inject(
    monkeypatch,
    kill_at=None,
    kill_in_save=None,
    kill_before=None,
    disk_full_at=None,
    nan_at=(),
    nan_on_targets=(),
    nan_in_fp16_from=None,
    overflow_at=(),
    blow_up_at=None,
    nan_weights_after=None,
    most_rows=None,
    needs_checkpointing=False,
    count_exchanges=False,
    rank=None,
    cpu_graphs=False,
    device="cpu",
):
    if cpu_graphs:
        monkeypatch.setattr(graphs, "Recorder", CpuRecorder)
    if rank is not None and int(os.environ["RANK"]) != rank:
        return
    counts = {"updates": 0, "saves": 0}
    update, token_losses, save_tensors = WeightUpdater.update, next_token.token_losses, files.save_tensors

    writes, save = [], Checkpointer.save
    # Tensors, so that they reach a recorded graph too.
    on_loss, on_fp16_loss, on_gradient = torch.ones(3, device=device)

    def noted_save(self, **kind):
        save(self, **kind)
        writes.extend([self.writing] if self.writing else [])

    def faulty_update(self, micro_batches, targets):
        counts["updates"] += 1
        if counts["updates"] in (kill_at, disk_full_at):
            wait(writes)  # So that it is certain which checkpoints there are.
        if counts["updates"] == kill_at:
            kill()
        if counts["updates"] == disk_full_at:
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        if counts["updates"] == 1 and count_exchanges:
            self.prepared.register_comm_hook(None, announced_exchange)
        on_loss.fill_(torch.nan if counts["updates"] in nan_at or targets in nan_on_targets else 1)
        on_fp16_loss.fill_(torch.nan if nan_in_fp16_from and counts["updates"] >= nan_in_fp16_from else 1)
        on_gradient.fill_(1e30 if counts["updates"] in overflow_at else 1)
        result = update(self, micro_batches, targets)
        with torch.no_grad():
            if counts["updates"] == blow_up_at:
                self.objective.model.norm.weight.mul_(-8)
            if counts["updates"] == nan_weights_after:
                self.objective.model.norm.weight[0] = torch.nan
        return result

    def faulty_losses(model, batch):
        losses = token_losses(model, batch)
        if not losses.requires_grad:
            return losses
        if (most_rows is not None and len(batch.ids) > most_rows) or needs_checkpointing > model.gradient_checkpointing:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        if losses.device.type != device:
            return losses
        losses.register_hook(lambda gradient: gradient * on_gradient)
        return losses * on_loss * (on_fp16_loss if torch.is_autocast_enabled(device) else 1)

    def faulty_save(tensors, path):
        save_tensors(tensors, path)
        counts["saves"] += 1
        if counts["saves"] == kill_in_save:
            os.truncate(path, 100)
            kill()

    if kill_before is not None:  # The name of a function in `files`, and which of its calls.
        name, fatal_call = kill_before
        calls, function = count(1), getattr(files, name)
        monkeypatch.setattr(files, name, lambda *args: function(*args) if next(calls) != fatal_call else kill())
    monkeypatch.setattr(Checkpointer, "save", noted_save)
    monkeypatch.setattr(WeightUpdater, "update", faulty_update)
    for objective in (next_token, preference):
        monkeypatch.setattr(objective, "token_losses", faulty_losses)
    monkeypatch.setattr(files, "save_tensors", faulty_save)


if __name__ == "__main__":  # Under `accelerate launch`: faults.py PLAN COMMAND [flags]
    inject(pytest.MonkeyPatch(), **json.loads(sys.argv[1]))
    main(sys.argv[2:])
