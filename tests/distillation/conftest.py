import pytest

from toolkit.tasks import on_policy


@pytest.fixture
def drawn(monkeypatch):
    """Every sample of a run, as (step, place, the number of the writer's layers, sample)."""
    found, sample_with = [], on_policy.sample_with

    def noting(context, model, sampler, rows, *arguments, **options):
        groups = sample_with(context, model, sampler, rows, *arguments, **options)
        if (step := context.step) in {each[0] for each in found if each[2] == model.config.num_hidden_layers}:
            found[:] = [
                each for each in found if (each[0], each[2]) != (step, model.config.num_hidden_layers)
            ]  # A trial's.
        found.extend(
            (step, row.place, model.config.num_hidden_layers, group[0]) for row, group in zip(rows, groups, strict=True)
        )
        return groups

    monkeypatch.setattr(on_policy, "sample_with", noting)
    return found
