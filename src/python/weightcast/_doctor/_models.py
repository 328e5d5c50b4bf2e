"""The trainer's config, and whether the servers agree with each other."""

from __future__ import annotations

from collections.abc import Sequence

from weightcast import CheckpointError, ModelError
from weightcast._config import check_config, config_text, settings_of
from weightcast._doctor._findings import Examination
from weightcast._push._source import download_config, fetch_folder, is_hub_name


def read_config(checkpoint: str, revision: str | None) -> str:
    """The text of the checkpoint's `config.json`. Of a model on the Hub, only that is fetched."""
    is_on_hub = is_hub_name(checkpoint)
    text = config_text((download_config if is_on_hub else fetch_folder)(checkpoint, revision))
    try:  # A damaged file is no fault of any server.
        settings_of(text)
    except (ModelError, TypeError, RecursionError) as error:
        raise CheckpointError(f"cannot use the config.json of {checkpoint}: {error}") from error
    return text


def compare_servers(servers: Sequence[Examination], differences: Sequence[str]) -> None:
    """Compares each server with the first of the list whose model is known."""
    known = [it for it in servers if it.model]
    for place, server in enumerate(known[1:], 1):
        twins = [it.name for it in known[:place] if it.name == server.name or it.ids & server.ids]
        if twins:
            server.add("failed", "fleet", f"it is the same server as {twins[0]}; list it once")
        else:
            _compare(known[0], server, differences)


def _compare(first: Examination, server: Examination, differences: Sequence[str]) -> None:
    assert first.model
    assert server.model
    if first.config is None or server.config is None:
        message = f"its config is not compared with that of {first.name}, since one is unknown"
        server.add("skipped", "fleet", message)
    else:
        try:
            check_config(first.config, server.config, differences)
        except ModelError as error:
            message = f"no trainer fits both it and {first.name}. For one that fits the latter, "
            server.add("failed", "fleet", message + str(error))
        else:
            server.add("ok", "fleet", f"its config matches that of {first.name}")
    if first.model.precision != server.model.precision:
        server.add(
            "warning",
            "fleet",
            f"it runs in {server.model.precision}, but {first.name} in {first.model.precision}; "
            "start them alike, unless their samples may differ",
        )
