"""The one owner of a worker's memory. Only this package counts bytes, evicts and emits cache operations."""

from .batches import Batch
from .manager import Allocation, CacheManager
from .prefixes import WORTH_SHARING

__all__ = ["WORTH_SHARING", "Allocation", "Batch", "CacheManager"]
