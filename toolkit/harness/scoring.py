"""A loaded task or group on the main process: its requests, and the harness's scores for their answers."""

import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import ExitStack
from numbers import Real
from typing import Any, Literal, NamedTuple

import lm_eval

from toolkit.console import log, plural
from toolkit.errors import UsageError
from toolkit.harness.lm import Answered, Encoder
from toolkit.harness.loading import Loaded, blaming, harness_seeds
from toolkit.harness.requests import Answer, Generation, Likelihood, Prompt, Request
from toolkit.patching import replacing

_TRIAL_DOCUMENTS = 16
_WHERE_FROM = ("metadata", "dataset_kwargs")  # A task's settings that hold paths.
Mode = Literal["min", "max"] | None


class About(NamedTuple):
    """What every rank knows of a benchmark."""

    summary: str
    digest: str
    modes: dict[str, Mode]
    """For each of its scores."""


class Scorer:
    def __init__(self, name: str, loaded: Loaded, encoder: Encoder) -> None:
        self.name, self._loaded, self._encoder = name, loaded, encoder
        self._instances = {own: list(task.instances) for own, task in loaded.tasks.items()}
        self._requests: dict[int, list[Request]] = {}
        for own, instances in self._instances.items():
            for instance in instances:
                with blaming(f"{own}, document {instance.doc_id + 1}"):
                    self._requests[id(instance)] = encoder.encode(instance)

    def requests(self, limit: int | None) -> list[Request]:
        """Those of each task's first `limit` documents."""
        instances = (instance for own in self._instances for instance in self._first(own, limit))
        return [request for instance in instances for request in self._requests[id(instance)]]

    def _first(self, task: str, limit: int | None) -> list[Any]:
        return [instance for instance in self._instances[task] if not limit or instance.doc_id < limit]

    def scores(self, answers: Mapping[Request, Answer], limit: int | None) -> dict[str, float]:
        return {key: value for key, (value, _) in self._results(answers, limit).items()}

    def _results(self, answers: Mapping[Request, Answer], limit: int | None) -> dict[str, tuple[float, Mode]]:
        with harness_seeds(), ExitStack() as stack:
            for own, task in self._loaded.tasks.items():
                task._instances = self._first(own, limit)
                for instance in task.instances:
                    instance.resps, instance.filtered_resps = [], {}
                stack.enter_context(replacing(task, "build_all_requests", lambda **options: None))
            model = Answered(self._requests, answers)
            found = lm_eval.evaluate(model, self._loaded._asdict(), limit=limit, bootstrap_iters=0, log_samples=False)

        results: dict[str, tuple[float, Mode]] = {}
        for own in sorted(found["results"], key=lambda own: own != self.name):
            for key, value in found["results"][own].items():
                metric, _, filter_name = key.rpartition(",")
                if metric and isinstance(value, Real):
                    path = [own != self.name and own, filter_name != "none" and filter_name, metric]
                    is_higher = found["higher_is_better"].get(own, {}).get(metric)
                    mode: Mode = None if is_higher is None else "max" if is_higher else "min"
                    results["/".join(filter(None, path))] = float(value), mode
        if generations := [answer for answer in answers.values() if isinstance(answer, Generation)]:
            results["answers_cut"] = sum(each.cut_off for each in generations), "min"
        return results

    def check(self, limit: int | None) -> About:
        """Run the task's filters and metrics on made-up answers, so that a fault in them shows now."""
        trial = min(limit or _TRIAL_DOCUMENTS, _TRIAL_DOCUMENTS)
        made_up: dict[Request, Answer] = {
            each: Generation("0", cut_off=False) if isinstance(each, Prompt) else Likelihood(-1.0, is_greedy=False)
            for each in self.requests(trial)
        }
        with blaming(self.name):
            modes = {key: mode for key, (_, mode) in self._results(made_up, trial).items()}
            if not modes.keys() - {"answers_cut"}:
                raise UsageError("none of its metrics gives a number. Check its metric_list.")
            return About(self._summary(), self._digest(), modes)

    def _summary(self) -> str:
        tasks = self._loaded.tasks.values()
        shots = sorted({task.config.num_fewshot for task in tasks})
        text = plural(sum(len(task.eval_docs) for task in tasks), "document")
        if self._loaded.groups:
            text += f" in {plural(len(tasks), 'task')}"
        text += f", {' or '.join(f'{number}-shot' for number in shots)}"
        cut = {
            (own, instance.doc_id)
            for own, instances in self._instances.items()
            for instance in instances
            if any(request.is_cut for request in self._requests[id(instance)])
        }
        if cut:
            documents = plural(len(cut), "document")
            hint = " A lower --eval.num_fewshot would leave more room." if shots[-1] else ""
            positions = f"the model's {self._encoder.max_length:,} positions"
            log.warning("%s: to fit %s, the start is cut from %s.%s", self.name, positions, documents, hint)
            text += f", {len(cut):,} of them cut"
        return text

    def _digest(self) -> str:
        digest = hashlib.sha256()

        def add(value: object) -> None:
            digest.update(re.sub(r" at 0x\w+", "", json.dumps(value, default=repr)).encode())

        add([lm_eval.__version__, [group.to_dict() for group in self._loaded.groups.values()]])
        for own, task in self._loaded.tasks.items():
            add({key: value for key, value in task.dump_config().items() if key not in _WHERE_FROM})
            add(list({instance.doc_id: instance.doc for instance in self._instances[own]}.values()))
        requests = self.requests(None)
        for request in requests:
            digest.update(request.inputs.tobytes())
        if any(isinstance(request, Prompt) for request in requests):
            add(self._encoder.model.generation_config.to_diff_dict())
        return digest.hexdigest()
