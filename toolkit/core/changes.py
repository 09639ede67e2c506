"""What differs between a checkpoint's run and this one, and whether that may be."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from toolkit.checkpoint.contents import Saved
from toolkit.core.batches import Feed
from toolkit.core.config import TrainConfig
from toolkit.errors import UsageError

# These say how one launch goes, and are expected to differ from the last one's.
_UNREMARKABLE = ("output_dir", "stop_after", "time_limit", "checkpoint.restart_data", "checkpoint.resume")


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
    return identity


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [
        f"{name} was {before[name]}, is {now[name]}" for name in now if name in before and before[name] != now[name]
    ]


def changed_settings(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    aside = (*_UNREMARKABLE, *["micro_batch_size"] * (now["micro_batch_size"] == "auto"))
    return differences(before, {name: value for name, value in now.items() if name not in aside})


def refuse_other_weights(saved: Saved, model: Any, meaning: Mapping[str, Any]) -> None:
    """Weights of the right shapes still mean something else under other token ids or classes, or on another base."""
    if mismatch := saved.mismatch(model):
        raise UsageError(
            f"{saved.folder} is of another model: {mismatch}. Give that run's model settings (its config.yaml has "
            "them), or start a new run in another --output_dir. --checkpoint.weights_only needs the same shapes too."
        )
    if found := differences(saved.state.get("meaning", {}), meaning):
        hint = " The bpe tokenizer changes with the data: to keep it, `toolkit export` it and give --model.tokenizer."
        raise UsageError(
            f"The weights in {saved.folder} are for another model ({'; '.join(found)}). Undo that change."
            + hint * found[0].startswith("tokenizer")
        )


def refuse_shared_upload(saved: Saved, config: TrainConfig) -> None:
    """A new experiment gets a new folder, where it would download, continue and prune the run at the same URL."""
    before, upload = saved.state["settings"], config.checkpoint.upload
    if upload and before["checkpoint.upload"] == upload and before["output_dir"] != config.output_dir:
        shaping = {name: value for name, value, neutral in config.leaves() if not neutral and name not in _UNREMARKABLE}
        if found := differences(before, shaping):
            raise UsageError(
                f"{upload} holds the run of {before['output_dir']}, which has other settings ({'; '.join(found)}). "
                "Give that --output_dir to carry it on, or another --checkpoint.upload and a new --output_dir."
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
