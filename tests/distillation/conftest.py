import pytest

from toolkit.tasks import on_policy


@pytest.fixture
def drawn(monkeypatch):
    """Every sample of a run, as (step, place, the number of the writer's layers, sample)."""
    found, sample_with = [], on_policy.sample_with

    def noting(context, model, sampler, rows, *arguments, **options):
        groups = sample_with(context, model, sampler, rows, *arguments, **options)
        for row, (each,) in zip(rows, groups, strict=True):
            found.append((context.step, row.place, model.config.num_hidden_layers, each))
        return groups

    monkeypatch.setattr(on_policy, "sample_with", noting)
    return found
