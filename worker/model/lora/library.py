"""A worker's adapters, and which of them each row of a pass uses.

Always true:
- While no row has an adapter, the model's own layers are in place, so such a pass costs nothing more.
- An adapter that cannot be used is refused alone, with the cause.
"""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import mlx.core as mx

from ....protocol.adapter import Adapter, stamp_adapter
from ....protocol.errors import Fault, RequestError
from ...plan.spec import NO_ADAPTER, AdapterSpec, ModelSpec
from ..checks import check_batching, engine_logits
from ..hooks.parts import is_expert_block
from ..hooks.replace import Proxy, replace
from ..network import Network
from .fit import Fitted, Use, fit
from .layers import AdaptedLayer, Bank, Rows, track_rows
from .layouts import read_adapter

log = logging.getLogger(__name__)

_KEPT_SELECTIONS = 16  # prefill and several decoding batches alternate
_COPIES = 3  # of a layer's output in float32: the update, DoRA's sum and its product


class Adapters:
    def __init__(self, network: Network, adapters: Sequence[Adapter]) -> None:
        self.refused: dict[str, str] = {}  # by folder, the cause
        self._specs: dict[str, AdapterSpec] = {}
        self._changed: set[str] = set()  # since the daemon last saw them
        self._banks: dict[int, dict[Use, Bank]] = {}  # by the layer's `id`
        self._selected: tuple[int, ...] = (0,)
        self._stand_ins = lru_cache(_KEPT_SELECTIONS)(self._make_stand_ins)
        updates: dict[tuple[int, Use], dict[int, Fitted]] = defaultdict(dict)
        for number, adapter in enumerate(adapters, 1):
            with self._refusing(adapter.folder):
                for each in self._read(adapter, number, network.module):
                    updates[id(each.layer), each.use][number] = each
        for layer, use in list(updates):  # each is freed as it is copied
            self._banks.setdefault(layer, {})[use] = Bank(updates.pop((layer, use)))
        self._places = (
            [place for place in network.parts.places() if self._is_changed(place[2])] if self._banks else []
        )
        for folder, spec in list(self._specs.items()):
            with self._refusing(folder, "this architecture does not run with it: "):
                self._try(network, spec.number)
        self.select(())

    def _read(self, adapter: Adapter, number: int, module: Any) -> list[Fitted]:
        folder = Path(adapter.folder)
        stamps = stamp_adapter(folder)
        with stamps.unchanged():
            weights = read_adapter(folder)
        fitted = fit(weights, module)
        if stamps.version != adapter.version:
            self._changed.add(adapter.folder)
        self._specs[adapter.folder] = AdapterSpec(number, weights.digest)
        return fitted

    @contextmanager
    def _refusing(self, folder: str, lead: str = "") -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._specs.pop(folder, None)
            self.refused[folder] = f"the adapter in {folder} cannot be used: {lead}{error}"
            log.error("%s", self.refused[folder])

    def _is_changed(self, child: Any) -> bool:
        """Whether it is a layer that adapters change, or a block of experts that holds one."""
        return any(
            id(layer) in self._banks for layer in (child.values() if is_expert_block(child) else [child])
        )

    def _try(self, network: Network, number: int) -> None:
        if network.parts.from_mlx_vlm:
            raise ValueError("mlx-vlm's kernels read weights directly, and would pass the adapter by")
        self.select([number])
        alone = engine_logits(network)
        if not mx.isfinite(alone).any():
            raise ValueError("its results are not numbers, as happens when float16 overflows")
        if network.abilities.can_batch:
            check_batching(network, alone, lambda compared: self.select([number * each for each in compared]))

    def counted_in(self, spec: ModelSpec) -> ModelSpec:
        """The spec with the adapters' weights, and with the workspace that they add to a pass."""
        banks = [bank for uses in self._banks.values() for bank in uses.values()]
        # Each token runs several experts, which is left to the measured workspace's margin.
        sizes = [size for bank in banks for size in (bank.down.shape[-1], *bank.up.shape[-2:])]
        widest = max((size for size in sizes if size < spec.footprint.vocabulary_size), default=0)
        footprint = dataclasses.replace(
            spec.footprint,
            weight_bytes=spec.footprint.weight_bytes + sum(bank.nbytes for bank in banks),
            activation_bytes=spec.footprint.activation_bytes + _COPIES * 4 * widest,
        )
        return dataclasses.replace(spec, footprint=footprint)

    def find(self, folder: str | None, resuming: bool = False) -> AdapterSpec:
        if folder is None:
            return NO_ADAPTER
        if folder not in self._specs:
            raise RequestError(self.refused.get(folder, "this worker has no such adapter"), Fault.UNAVAILABLE)
        if resuming and folder in self._changed:
            raise RequestError("the adapter's files changed in the middle of this reply", Fault.UNAVAILABLE)
        return self._specs[folder]

    def select(self, adapters: Sequence[int]) -> None:
        """Give each row its adapter, until the next call: also in an overlapped pass, and in a replay."""
        selected = tuple(adapters) if len(set(adapters)) > 1 else (max(adapters, default=0),)
        if selected != self._selected:
            self._selected = selected
            for (owner, key, _), layer in zip(self._places, self._stand_ins(selected), strict=True):
                replace(owner, key, layer)

    def _make_stand_ins(self, selected: tuple[int, ...]) -> list[Any]:
        rows = Rows(selected)
        return [self._stand_in(layer, rows) for _, _, layer in self._places]

    def _stand_in(self, layer: Any, rows: Rows) -> Any:
        if id(layer) not in self._banks:
            return Proxy(layer, partial(track_rows, rows)) if len(rows.adapters) > 1 else layer
        deltas = {use: delta for use, bank in self._banks[id(layer)].items() if (delta := bank.select(rows))}
        return AdaptedLayer(layer, rows, deltas) if deltas else layer
