"""Change the named fields of a model's config, at any depth, and nothing else."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

import transformers
from transformers.modeling_rope_utils import RopeParameters

from toolkit.errors import UsageError, suggest
from toolkit.settings import merge

_FLAG = "--model.overrides."
_GENERATION = {name for name in transformers.GenerationConfig().to_dict() if not name.startswith(("_", "transformers"))}
_WHOLE_MAPS = ("id2label", "label2id")  # Each is one list of classes.
_ROPE_MAPS = ("rope_parameters", "rope_scaling")
_ROPE_KEYS = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")  # Once fields of their own.
_SET_ELSEWHERE = {"dtype": "--precision", "torch_dtype": "--precision", "attn_implementation": "--model.attention"}


def split_overrides(known: Any, overrides: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those for the config, and those for the generation settings. Both hold the ids of special tokens."""
    nested = _nested(overrides)
    own = _fields(known)
    fields = {name: value for name, value in nested.items() if name in own or name not in _GENERATION}
    generation = {
        name: value
        for name, value in nested.items()
        if name in _GENERATION and (name not in own or name.endswith("_token_id") or name == "use_cache")
    }
    return fields, generation


def overridden(known: Any, stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> Any:
    """A config from what its file has `stored`, with changes. `known` is the config without them.

    It is built anew, so that what follows from a changed field, such as the size of a head, is derived again.
    """
    built = type(known).from_dict(_changed(known, stored, overrides, ""))
    _refuse_lost(built, overrides, "")
    return built


def as_trained(known: Any, stored: Mapping[str, Any], overrides: Mapping[str, Any], trained: Mapping[str, Any]) -> Any:
    """The same for weights that were `trained` with another outcome of these overrides, whose maps then hold."""
    fields = {**stored, **{known.attribute_map.get(name, name): value for name, value in overrides.items()}}
    fields |= {name: trained[name] for name, value in overrides.items() if isinstance(value, dict) and name in trained}
    if "rope_parameters" in overrides and "rope_parameters" in trained:
        fields = {**fields, "rope_parameters": trained["rope_parameters"], "rope_scaling": None}
    return type(known).from_dict(copy.deepcopy(fields))


def _nested(overrides: Mapping[str, Any]) -> dict[str, Any]:
    return merge({}, overrides, {name.partition(".")[0] for name in overrides})


def _fields(known: Any) -> set[str]:
    names = {*known.to_dict(), *known.attribute_map, *inspect.signature(type(known)).parameters, "num_labels"}
    return (names | {*_ROPE_MAPS, *_ROPE_KEYS} if getattr(known, "rope_parameters", None) else names) - {"kwargs"}


def _is_rope(known: Any, name: str) -> bool:
    return name in (*_ROPE_MAPS, *_ROPE_KEYS) and bool(getattr(known, "rope_parameters", None))


def _changed(known: Any, stored: Mapping[str, Any], overrides: Mapping[str, Any], path: str) -> dict[str, Any]:
    fields = copy.deepcopy(dict(stored))
    for name in overrides:
        _refuse_unknown(known, name, path)
    _fit_layer_lists(known, fields, overrides)
    if rope := {name: value for name, value in overrides.items() if _is_rope(known, name)}:
        _change_rope(known, fields, rope, path)
    for name in [name for name in overrides if name not in rope]:
        value, own = overrides[name], known.attribute_map.get(name, name)
        before = getattr(known, own, None)
        if isinstance(before, transformers.PreTrainedConfig) and isinstance(value, Mapping):
            value = _changed(before, fields.get(own) or before.to_dict(), _nested(value), f"{path}{name}.")
        elif isinstance(before, Mapping) and isinstance(value, Mapping) and name not in _WHOLE_MAPS:
            value = merge(before, value)
        elif isinstance(before, float) and type(value) is int:  # A config may refuse 0 for 0.0.
            value = float(value)
        for alias in [alias for alias, target in known.attribute_map.items() if target == own]:
            fields.pop(alias, None)  # The file's other spelling would win.
        if name == "num_labels" and value != known.num_labels:
            fields = {key: item for key, item in fields.items() if key not in _WHOLE_MAPS or key in overrides}
        fields[own] = value
    return fields


def _refuse_unknown(known: Any, name: str, path: str) -> None:
    if name in _SET_ELSEWHERE:
        raise UsageError(f"{_FLAG}{path}{name} would have no effect. Use {_SET_ELSEWHERE[name]}.")
    if name in _fields(known):
        return
    parts = {part: getattr(known, part, None) for part in known.sub_configs}
    inside = [f"{_FLAG}{path}{part}.{name}" for part, config in parts.items() if config and name in _fields(config)]
    hint = f"Give it as {' or '.join(inside)}." if inside else suggest(name, _fields(known) | _GENERATION)
    raise UsageError(f"{_FLAG}{path}{name} is not a field of {type(known).__name__}. {hint}")


def _fit_layer_lists(known: Any, fields: dict[str, Any], overrides: Mapping[str, Any]) -> None:
    """With another number of layers, a stored list of their types is cut, or repeats its pattern."""
    depth = overrides.get("num_hidden_layers")
    for name, types in fields.items():
        if isinstance(depth, int) and name.endswith("layer_types") and len(types or ()) == known.num_hidden_layers:
            period = next(size for size in range(1, len(types) + 1) if types[size:] == types[:-size])
            fields[name] = [types[index % period] for index in range(depth)]


def _change_rope(known: Any, fields: dict[str, Any], overrides: Mapping[str, Any], path: str) -> None:
    """transformers reads these from several places, by priority. They are all put into one."""
    rope = copy.deepcopy(known.rope_parameters)
    kinds = [kind for kind, part in rope.items() if isinstance(part, dict)]
    for name, value in overrides.items():
        changes: Any = {name: value} if name in _ROPE_KEYS else value
        if changes is None:
            changes = {"rope_type": "default"}
        if not isinstance(changes, Mapping):
            raise UsageError(f"{_FLAG}{path}{name} must be a map, such as '{{rope_type: linear, factor: 2.0}}'.")
        if not kinds:
            rope = _changed_rope(rope, changes, f"{path}{name}")
        elif all(kind in kinds and isinstance(part, Mapping) for kind, part in changes.items()):
            rope |= {kind: _changed_rope(rope[kind], part, f"{path}{name}.{kind}") for kind, part in changes.items()}
        else:
            raise UsageError(
                f"{_FLAG}{path}{name} does not say which layers it is for, and {type(known).__name__} has rotary "
                f"settings for each of {', '.join(kinds)}. Name one, as in "
                f"{_FLAG}{path}rope_parameters.{kinds[0]}.rope_theta."
            )
    fields.pop("rope_scaling", None)
    fields["rope_parameters"] = rope
    fields |= {name: rope[name] for name in _ROPE_KEYS if name in rope and (name in fields or hasattr(known, name))}


def _changed_rope(before: Mapping[str, Any], changes: Mapping[str, Any], path: str) -> dict[str, Any]:
    changes = {"rope_type" if key == "type" else key: value for key, value in changes.items()}
    keys = {*RopeParameters.__annotations__, *before}
    if unknown := sorted(changes.keys() - keys):
        raise UsageError(f"{_FLAG}{path}.{unknown[0]} is no setting of rotary positions. {suggest(unknown[0], keys)}")
    changes |= {key: float(changes[key]) for key in ("factor", "rope_theta") if type(changes.get(key)) is int}
    rope = {key: value for key, value in before.items() if key != "type"}
    if changes.get("rope_type") == "default":  # No scaling, and so none of its settings.
        rope = {key: value for key, value in rope.items() if key in _ROPE_KEYS[:2] or key.startswith("mrope")}
    rope = {key: value for key, value in (rope | changes).items() if value is not None}
    scaling = [key for key in changes if key in rope and key not in (*_ROPE_KEYS, "rope_type", "mrope_section")]
    if scaling and rope.get("rope_type", "default") == "default":
        raise UsageError(f"{_FLAG}{path}.{scaling[0]} has no effect without a rope_type, such as linear. Add one.")
    return rope


def _refuse_lost(built: Any, overrides: Mapping[str, Any], path: str) -> None:
    """A config may work a field out from others, whatever it is given. None asks for just that."""
    for name, value in overrides.items():
        found = getattr(built, name, value)
        if isinstance(found, transformers.PreTrainedConfig) and isinstance(value, Mapping):
            _refuse_lost(found, _nested(value), f"{path}{name}.")
        elif isinstance(value, int | float) and isinstance(found, int | float | None) and found != value:
            raise UsageError(
                f"{_FLAG}{path}{name} {value} has no effect: {type(built).__name__} makes it {found}, from its other "
                "fields. Override those too, or drop this."
            )
