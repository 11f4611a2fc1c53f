"""Data as batches."""

from purefit.data.indexed import Batches, batches, epoch_orders, fingerprint

__all__ = ["Batches", "batches", "epoch_orders", "fingerprint"]
