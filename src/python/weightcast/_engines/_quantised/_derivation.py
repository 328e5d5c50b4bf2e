"""Turns a trainer's offer into the tensors that a quantised checkpoint of its model would hold."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch

from weightcast import Derived, ModelError, TensorSpec, UsageError
from weightcast._engines._live import LiveModel, Unit
from weightcast._engines._quantised._checkpoint import (
    ACTIVATION_SCALES,
    CACHE_SCALES,
    ServerCheckpoint,
)
from weightcast._engines._quantised._config import QuantisationConfig, Scheme, read_config
from weightcast._engines._quantised._dtypes import is_code
from weightcast._engines._quantised._layers import (
    QuantisedWeight,
    find_destinations,
    quantised_weights,
)
from weightcast._engines._quantised._offer import StoredOffer
from weightcast._engines._quantised._stacks import Stack
from weightcast._names import Names
from weightcast._tensors import CASTABLE

_SEND_CODES = "send the quantised checkpoint's own tensors"


def stored_offer(
    live: LiveModel, units: Sequence[Unit], offered: Sequence[TensorSpec], frozen: Names
) -> StoredOffer:
    """Returns what the server's loader must be given, for the tensors that the trainer offers.

    Raises ModelError if the trainer sends floats from which no codes can be made.
    """
    unchanged, weights = StoredOffer(live, list(offered)), quantised_weights(units)
    config = read_config(live.config, live.checkpoint_folder()) if weights and offered else None
    if config is None:  # the server is unquantised, or quantises floats for itself
        return unchanged
    derivation, floats = _Derivation(live, config, offered, frozen), filter(_is_matrix, offered)
    try:
        destinations = find_destinations(live, units, weights, list(floats), unchanged.load)
    except ModelError:
        if not derivation.sends_codes:
            raise
        destinations = {}  # the loader may insist on the codes, which that trace leaves out
    return derivation.run(destinations)


def _is_matrix(spec: TensorSpec) -> bool:
    is_stack = len(spec.shape) == 3 and "scale" not in spec.name.rpartition(".")[2]
    is_single = len(spec.shape) == 2 and spec.name.endswith(".weight")
    return spec.dtype in CASTABLE and (is_single or is_stack)


class _Derivation:
    def __init__(
        self,
        live: LiveModel,
        config: QuantisationConfig,
        offered: Sequence[TensorSpec],
        frozen: Names,
    ) -> None:
        self._config, self._checkpoint = config, ServerCheckpoint(live)
        self._stored = StoredOffer(live, can_quantise=bool(config.schemes))
        self._offered = {spec.name: spec for spec in offered}
        self._sent = {name for name in self._offered if name not in frozen}
        self.sends_codes = any(is_code(self._offered[name].dtype) for name in self._sent)
        # What is derived or constant takes the place of a frozen tensor with the same name.
        self._specs: dict[str, TensorSpec] = {}
        self._schemes: dict[QuantisedWeight, list[Scheme]] = {}
        self._outputs: dict[Hashable, list[TensorSpec]] = {}  # a cache, which experts share

    def run(self, destinations: dict[str, QuantisedWeight]) -> StoredOffer:
        fused = defaultdict(list)
        for name, place in destinations.items():
            fused[place, _parent(name)].append(self._offered[name])
        for name, spec in self._offered.items():
            weight = destinations.get(name)
            if weight and self._schemes_of(weight):
                self._add_floats(spec, weight, fused[weight, _parent(name)])
            elif weight and name not in self._sent:  # it only shows which layer is frozen
                if name in self._checkpoint.specs:
                    self._specs[name] = self._checkpoint.specs[name]
            elif weight and not self.sends_codes:
                raise self._refusal(spec)
            else:  # beside a checkpoint's codes may be floats that the loader itself quantises
                self._add_unchanged(spec)
        if not any(name.endswith(CACHE_SCALES) for name in self._sent):
            for name in self._checkpoint.specs:
                if name.endswith(CACHE_SCALES):
                    self._add_constant(name, self._checkpoint.read(name))
        self._stored.specs = list(self._specs.values())
        return self._stored

    def _schemes_of(self, weight: QuantisedWeight) -> list[Scheme]:
        """The config's schemes that fit the layer's load-time parameters."""
        if weight not in self._schemes:
            schemes = [it for it in self._config.schemes if weight.endings(it.quantisation)]
            if len({it.quantisation for it in schemes}) > 1 or self._config.unsupported:
                schemes = [it for it in schemes if weight.has_blocks_of(it.quantisation)]
            self._schemes[weight] = [
                Scheme(weight.adapt(it.quantisation), it.is_calibrated) for it in schemes
            ]
        return self._schemes[weight]

    def _refusal(self, spec: TensorSpec) -> ModelError:
        kind = " or ".join(self._config.unsupported) or f"a variant of {self._config.method}"
        return ModelError(
            f"the server keeps {spec.name} in {kind}, which weightcast cannot make from floats; "
            f"{_SEND_CODES}, or start the server unquantised or in a format of docs/quantised.md"
        )

    def _add_unchanged(self, spec: TensorSpec) -> None:
        self._specs.setdefault(spec.name, spec)
        module, _, ending = spec.name.rpartition(".")
        if (
            is_code(spec.dtype)
            and ending in ("weight", "weight_packed")
            and spec.name in self._sent
        ):
            for name in (f"{module}.{it}" for it in ACTIVATION_SCALES):
                if name in self._checkpoint.specs and name not in self._sent:
                    self._add_constant(name, self._checkpoint.read(name))

    def _add_floats(
        self, spec: TensorSpec, weight: QuantisedWeight, fused: Sequence[TensorSpec]
    ) -> None:
        """`fused` are the floats that the layer keeps in one matrix, `spec` among them."""
        quantisation = self._schemes[weight][0].quantisation
        stack = Stack.of(spec, self._offered, quantisation) if len(spec.shape) == 3 else None
        upright = stack.upright() if stack else spec

        # An engine keeps one global scale for a fused layer, so its matrices must agree on it.
        partners = tuple(fused) if quantisation.format == "nvfp4" and not stack else ()
        is_transposed = stack is not None and stack.is_transposed
        module = spec.name.removesuffix(".weight")
        for index, output in enumerate(self._outputs_of(upright, weight)):
            name = f"{module}.{output.name}"
            if name != spec.name and name in self._sent:
                raise ModelError(
                    f"the trainer sends {name} beside the floats of {spec.name}; "
                    f"send the floats alone, or {_SEND_CODES}"
                )
            if stack:
                self._stored.views[name] = functools.partial(stack.views, output.name)
            self._specs[name] = TensorSpec(name, output.dtype, output.shape)
            self._stored.derived[name] = Derived(spec, quantisation, index, partners, is_transposed)

        rows, columns = upright.shape[-2:]
        shape = rows // len(stack.projections) if stack else rows, columns
        for layer in stack.layers() if stack else [module]:
            self._add_constants_of(layer, weight, shape, spec.name in self._sent)

    def _outputs_of(self, spec: TensorSpec, weight: QuantisedWeight) -> list[TensorSpec]:
        """The codes and scales of `spec`, each under the ending that the layer has for it."""
        key = weight, spec.dtype, spec.shape
        if key in self._outputs:
            return self._outputs[key]
        schemes = self._schemes[weight]
        try:
            outputs, *others = (scheme.quantisation.outputs(spec) for scheme in schemes)
        except UsageError as error:
            raise ModelError(f"{error}; see that the server runs the trainer's model") from error
        if any(other != outputs for other in others):
            raise ModelError(
                "several groups of the server's quantisation config fit this worker's share of "
                f"{spec.name}; {_SEND_CODES}, or split the layer among fewer workers"
            )
        self._outputs[key] = []
        for ending, output in zip(weight.endings(schemes[0].quantisation), outputs, strict=True):
            is_flat = weight.forms[ending].dim() == 1  # as are ModelOpt's scales for channels
            shape = output.shape[:1] if is_flat else output.shape
            self._outputs[key].append(TensorSpec(ending, output.dtype, shape))
        return self._outputs[key]

    def _add_constants_of(
        self, layer: str, weight: QuantisedWeight, shape: Sequence[int], is_sent: bool
    ) -> None:
        """Adds what a checkpoint stores for a layer, and what its floats do not determine."""
        for ending in ("weight_shape", *ACTIVATION_SCALES):
            name = f"{layer}.{ending}"
            if ending not in weight.forms or name in self._sent:
                continue
            if ending == "weight_shape":
                self._add_constant(name, torch.tensor(shape, device="cpu"))
            elif name in self._checkpoint.specs:
                self._add_constant(name, self._checkpoint.read(name))
            elif is_sent and self._is_calibrated(layer, weight):
                where = "its checkpoint lacks" if self._checkpoint.specs else "no checkpoint holds"
                raise ModelError(
                    f"the server needs the calibrated {name}, which {where} and floats do not "
                    "determine; start the server in the folder of its quantised checkpoint, have "
                    "the trainer send the calibrated scales, or use dynamic activations"
                )
            else:  # some layers have such a parameter, and never use it
                self._add_constant(name, torch.ones((), device="cpu"))

    def _is_calibrated(self, layer: str, weight: QuantisedWeight) -> bool:
        """Whether the layer needs calibrated activation scales, which its checkpoint lacks.

        Several schemes may fit the layer. If the checkpoint stores its codes, then the lack of
        scales shows that it uses a scheme without them, provided that there is one.
        """
        stored = self._checkpoint.specs.get(f"{layer}.{weight.codes}")
        agree = all if stored and is_code(stored.dtype) else any
        return agree(scheme.is_calibrated for scheme in self._schemes[weight])

    def _add_constant(self, name: str, tensor: torch.Tensor) -> None:
        self._stored.constants[name] = tensor
        self._specs[name] = TensorSpec(name, tensor.dtype, tensor.shape)


def _parent(name: str) -> str:
    """The module that holds the layer of a weight, such as an attention block or an expert."""
    return name.rsplit(".", 2)[0]
