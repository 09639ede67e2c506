"""What differs between a checkpoint's run and this one, and whether that may be."""

import hashlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from toolkit.checkpoint.contents import Saved
from toolkit.core.config import TrainConfig
from toolkit.errors import UsageError
from toolkit.loader.batches import Feed
from toolkit.loader.digests import sample_digest
from toolkit.loader.order import Cursor
from toolkit.loader.plan import Plan
from toolkit.model_info import model_info
from toolkit.runtime.record import as_stored

# These say how one launch goes, and are expected to differ from the last one's.
_UNREMARKABLE = ("output_dir", "stop_after", "time_limit", "checkpoint.restart_data", "checkpoint.resume")
# A finished run may be given these anew: they say where something is, which is known by its content, or how long it is.
_BESIDE_TRAINING = ("data.", "model.name", "model.tokenizer", "teacher.", "max_steps", "epochs")


def data_identity(feed: Feed, seed: int, shuffle: bool) -> dict[str, Any]:
    """What decides the rows and their order. Data can say more in an `identity` dictionary of its own."""
    identity = {"seed": seed, "shuffle": shuffle, **getattr(feed.data, "identity", {}), "rows": feed.length}
    if feed.length and not hasattr(feed.data, "identity"):
        digest = hashlib.sha256()
        for leaf in tree_leaves([feed.splitter.load(0, 0, [index]) for index in (0, feed.length - 1)]):
            if isinstance(leaf, Tensor):  # Rounded, since another machine's last bits may differ.
                digest.update(leaf.detach().to("cpu", torch.bfloat16).float().numpy().tobytes())
            elif isinstance(leaf, str | int):
                digest.update(repr(leaf).encode())
        identity["first and last row"] = digest.hexdigest()[:12]
        identity["a sample of rows"] = sample_digest(feed.data, feed.length)
    return identity


def model_identity(model: Any, task: Any) -> dict[str, Any]:
    return {**model_info(model).identity, **getattr(task, "identity", {})}


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [
        f"{name} was {before[name]}, is {now[name]}" for name in now if name in before and before[name] != now[name]
    ]


def changed_settings(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    aside = (*_UNREMARKABLE, *["micro_batch_size"] * (now["micro_batch_size"] == "auto"))
    return differences(as_stored(before), as_stored({name: now[name] for name in now if name not in aside}))


def refuse_other_weights(saved: Saved, model: Any, meaning: Mapping[str, Any]) -> None:
    """Weights of the right shapes still mean something else under other token ids or classes, or on another base."""
    if mismatch := saved.mismatch(model):
        raise UsageError(
            f"{saved.folder} is of another model: {mismatch}. Give that run's model settings (its config.yaml has "
            "them), or start a new run in another --output_dir. --checkpoint.weights_only needs the same shapes too."
        )
    refuse_other_meaning(saved.folder, saved.state.get("meaning", {}), meaning)


def refuse_other_meaning(weights: Path, before: Mapping[str, Any], meaning: Mapping[str, Any]) -> None:
    if found := differences(before, meaning):
        hint = " To get that tokenizer, `toolkit export` the checkpoint and give the folder as --model.tokenizer."
        raise UsageError(
            f"The weights in {weights} are for another model ({'; '.join(found)}). Undo that change."
            + hint * found[0].startswith("tokenizer")
        )


def refuse_passed_length(saved: Saved, plan: Plan, cursor: Cursor) -> None:
    step, most = saved.state["step"], plan.max_steps
    if most is not None and step > most:
        asked = f"--max_steps {most}"
    elif plan.epochs and plan.epochs_done(step, cursor) + (not plan.starts_epoch(step, cursor)) > plan.epochs:
        asked = f"--epochs {plan.epochs}"
    else:
        return
    raise UsageError(
        f"{saved.folder} is at step {step}, which is past {asked}. Ask for more, or start a new run in another "
        "--output_dir."
    )


def refuse_change_after_the_end(saved: Saved, config: TrainConfig, given: Collection[str]) -> None:
    """The result would be that of the old settings."""
    now = {leaf.name: leaf.value for leaf in config.leaves() if leaf.kind == "experiment"}
    now = {name: value for name, value in now.items() if not name.startswith(_BESIDE_TRAINING)}
    if "checkpoint.best" not in given:  # The recipe chose it among the metrics, which may change.
        del now["checkpoint.best"]
    if found := differences(as_stored(saved.state["settings"]), as_stored(now)):
        raise UsageError(
            f"{saved.folder} is the end of a run with other settings ({'; '.join(found)}), and no step is left for "
            "the new ones. Raise --max_steps or --epochs to train on, or start a new run in another --output_dir."
        )


def refuse_other_run(saved: Saved, identity: Mapping[str, Mapping[str, Any]], may_restart: bool) -> bool:
    """Returns whether the data differs, which is allowed only with `may_restart`."""
    before = saved.state["identity"]
    weights_only = f"--checkpoint.resume {saved.folder} --checkpoint.weights_only, with a new --output_dir"
    for part in ("model", "optimizer"):
        if found := differences(before[part], identity[part]):
            what = "model or teacher" if "teacher" in before[part] else part
            raise UsageError(
                f"{saved.folder} was trained with another {what} ({'; '.join(found)}). Undo that change, or start "
                f"from its weights alone: {weights_only}."
            )
    found = differences(before["data"], identity["data"])
    if found and not may_restart:
        raise UsageError(
            f"{saved.folder} was trained on other data ({'; '.join(found)}), so its place in the data means nothing "
            "here. Undo that change; or keep the optimizer and start the data anew with --checkpoint.restart_data; "
            f"or take only the weights: {weights_only}."
        )
    return bool(found)
