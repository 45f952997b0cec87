"""Outputs for reports. A service's client is imported when its sink is made, and not before."""

from truetally.sinks.console import Console
from truetally.sinks.mlflow import MLflow
from truetally.sinks.notify import Notify
from truetally.sinks.sink import Sink
from truetally.sinks.tensorboard import TensorBoard
from truetally.sinks.wandb import WandB

__all__ = ["Console", "MLflow", "Notify", "Sink", "TensorBoard", "WandB"]
