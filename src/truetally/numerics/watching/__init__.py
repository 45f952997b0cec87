"""Watching a model: hooks hand tensors to probes, which record their statistics in a Tally."""
