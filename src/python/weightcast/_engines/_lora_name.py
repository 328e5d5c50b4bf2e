"""Makes an adapter one of the models that a server's requests may name."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from weightcast import EngineError
from weightcast._engines._http import HttpClient
from weightcast._lora import LoRA


class LoRAName:
    """`load` posts a body to the server's route for loading an adapter from a path."""

    def __init__(
        self, lora: LoRA, server: HttpClient, load: Callable[[Mapping[str, str]], object]
    ) -> None:
        self._lora, self._server, self._load = lora, server, load

    def is_listed(self) -> bool:
        """Raises if another model has the name."""
        name = self._lora.name
        paths = {it["id"]: it["root"] for it in self._server.get("/v1/models")["data"]}
        if paths.get(name, self._lora.path) != self._lora.path:
            raise EngineError(
                f"the server already has a model named {name}, from {paths[name]}; unload that, "
                "or give from_lora another `name`"
            )
        return name in paths

    def register(self) -> None:
        """The workers must hold a version of the adapter, since the server loads it at once."""
        if not self.is_listed():
            self._load({"lora_name": self._lora.name, "lora_path": self._lora.path})
