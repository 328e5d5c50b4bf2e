"""An update's metrics in verl's real logger."""

import json

from verl.utils.tracking import Tracking

from weightcast.integrations.verl._tracking import log_with_next_step


def test_the_latest_update_is_logged_once_with_the_next_step(tmp_path, monkeypatch):
    path = tmp_path / "log.jsonl"
    monkeypatch.setenv("VERL_FILE_LOGGER_PATH", str(path))
    tracking = Tracking("project", "run", ["file"])
    log_with_next_step({"weightcast/version": 0.0})
    log_with_next_step({"weightcast/version": 1.0})
    tracking.log(data={"loss": 0.5}, step=1)
    tracking.log({"loss": 0.25}, 2)
    tracking.finish()
    assert [json.loads(it) for it in path.read_text().splitlines()] == [
        {"step": 1, "data": {"weightcast/version": 1.0, "loss": 0.5}},
        {"step": 2, "data": {"loss": 0.25}},
    ]
