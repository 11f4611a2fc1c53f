"""Data as batches."""

from purefit._internal.nested import batch_size
from purefit.data.hashing import fingerprint
from purefit.data.indexed import Batches, batches, epoch_orders
from purefit.data.kinds import length, shuffles
from purefit.data.source import shard

__all__ = ["Batches", "batch_size", "batches", "epoch_orders", "fingerprint", "length", "shard", "shuffles"]
