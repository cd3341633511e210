import pytest
import torch
from torch.optim import lr_scheduler

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.sections.train import Optimizer, Train
from reprise.engines.rl.schedules import horizon_warning, learning_rate


def rates_of(make_scheduler, count):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler, rates = make_scheduler(optimizer), []
    for _ in range(count):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


@pytest.mark.parametrize(
    ("decay", "theirs"),
    [
        ("constant", lambda optimizer: lr_scheduler.ConstantLR(optimizer, 1)),
        ("linear", lambda optimizer: lr_scheduler.LinearLR(optimizer, 1, 0.1, total_iters=14)),
        ("cosine", lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, T_max=14, eta_min=0.1)),
    ],
)
def test_the_rate_rises_falls_and_stays_as_torchs_schedules_do(decay, theirs):
    settings = Optimizer(learning_rate=1, warmup_steps=3, decay=decay, min_learning_rate=0.1)
    rising = rates_of(lambda optimizer: lr_scheduler.LinearLR(optimizer, 1 / 6, 1, total_iters=5), 6)
    falling = rates_of(theirs, 15)
    ours = [learning_rate(update, 2, 10, settings) for update in range(24)]
    assert ours == pytest.approx(rising + falling + falling[-1:] * 3)


def test_more_steps_than_the_decay_was_planned_for_are_refused_if_they_would_learn_nothing():
    with pytest.raises(InputError, match="decay_until=20"):
        horizon_warning(10, Train(steps=20, optimizer={"decay": "cosine"}))
    with_floor = Train(steps=20, optimizer={"decay": "cosine", "min_learning_rate": 1e-7})
    assert "still ends at step 10" in horizon_warning(10, with_floor)
    assert horizon_warning(10, Train(steps=20, optimizer={"decay": "cosine", "decay_until": 10})) is None
    assert horizon_warning(10, Train(steps=20)) is None
