"""A task that adds to another one."""

from collections.abc import Sequence
from typing import Any

from toolkit.core.task import Task
from toolkit.distributed.features import Feature


class _Forwarded:
    """A member that a wrapper reads from its task. A subclass or the wrapper itself may still set its own."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, wrapper: "TaskWrapper | None", owner: type) -> Any:
        return self if wrapper is None else getattr(wrapper.task, self.name)


class TaskWrapper(Task):
    """Is `task` in every member of `Task` that a subclass does not define. None is listed, so none can be missed."""

    def __init__(self, task: Task) -> None:
        self.task = task

    @property
    def prepares_steps(self) -> bool:
        return self.task.prepares_steps or not isinstance(type(self).prepare_step, _Forwarded)

    @property
    def reads_first_weights(self) -> bool:
        return self.task.reads_first_weights or super().reads_first_weights

    def layout_needs(self, model: Any) -> Sequence[Feature]:
        adds_to_the_loss = not getattr(self.loss, "__module__", "").startswith("toolkit.")
        return [*self.task.layout_needs(model), *([Feature.OWN_STEP] if adds_to_the_loss else [])]


for _name in vars(Task):
    if not _name.startswith("_") and _name not in vars(TaskWrapper):
        setattr(TaskWrapper, _name, _Forwarded(_name))
