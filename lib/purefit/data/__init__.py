"""Data as batches."""

from purefit.data.hashing import fingerprint
from purefit.data.indexed import Batches, batches, epoch_orders
from purefit.data.kinds import length, shuffles
from purefit.data.source import shard
from purefit.nested import batch_size

__all__ = ["Batches", "batch_size", "batches", "epoch_orders", "fingerprint", "length", "shard", "shuffles"]
