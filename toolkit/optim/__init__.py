"""Optimizers by name, Muon, and the learning-rate and beta2 schedules."""

from toolkit.optim.optimizers import OptimConfig, build_optimizer
from toolkit.optim.schedules import Beta2Config, ScheduleConfig, Schedules

__all__ = ["Beta2Config", "OptimConfig", "ScheduleConfig", "Schedules", "build_optimizer"]
