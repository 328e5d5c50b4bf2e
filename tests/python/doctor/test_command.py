"""The command line of `weightcast doctor URL...`, and what it prints."""

import base64
import subprocess

import pytest
from ranks import environment
from stand_in import RefusedError, StandIn

from weightcast._doctor._command import main


def test_text_stays_text_and_credentials_stay_hidden(url, capfd):
    evil, quoting = StandIn(), StandIn()
    evil.model_config["model"] = "s3://me:bucket-key@a\x1b[2J\x9b\u202e\nFAILED" + "b" * 10_000
    basic = base64.b64encode(b"user:password1").decode()

    def quote():
        raise RefusedError(500, f"no key-12345 or password1 or Basic {basic}")

    quoting.hooks["/v1/models"] = quote
    urls = [url(it).replace("://", "://user:password1@") for it in (evil, quoting)]
    assert main([*urls, "--api-key=key-12345"]) == 1
    output = capfd.readouterr().out
    assert r"s3://a\x1b[2J\x9b\u202e FAILEDbbb" in output
    assert "no ... or ... or ..." in output
    assert all(line.isprintable() and len(line) < 2100 for line in output.split("\n"))
    assert not any(it in output for it in ("password1", "key-12345", "bucket-key", basic))


@pytest.mark.parametrize(
    ("words", "error"),
    [
        (["user:hunter2@host:8000\x1b"], "is neither a URL"),
        (["127.0.0.1:1"], "'127.0.0.1:1' is neither a URL such as http://host:8000"),
        (["http://127.0.0.1:1?key=hunter2"], "leave out any query"),
        (["http://127.0.0.1:1/?user=a@b&key=hunter2"], "leave out any query"),
        (["http://127.0.0.1:1#hunter2@127.0.0.1:2"], "percent-encode"),
        (["http://127.0.0.1:hunter2/x@127.0.0.1:2"], "percent-encode"),
        (["http://127.0.0.1:1", "--apikey=hunter2"], "unrecognized arguments: --apikey;"),
        (["http://127.0.0.1:1", "--checkpoint=/absent/model"], "there is no folder /absent/model"),
        (["http://127.0.0.1:1", "--timeout=0"], "no number of seconds"),
    ],
)
def test_bad_input_is_refused(words, error, capfd):
    assert main(words) == 1
    output, errors = capfd.readouterr()
    assert (output, errors.strip().isprintable(), "hunter2" in errors) == ("", True, False)
    assert error in errors


@pytest.mark.parametrize(
    "text", ["", '{"a": 1,}', '{"a": {"__float__": []}}', "[" * 100_000], ids=range(4)
)
def test_a_damaged_config_is_named(text, tmp_path, capfd):
    (tmp_path / "config.json").write_text(text)
    assert main(["http://127.0.0.1:1", f"--checkpoint={tmp_path}"]) == 1
    assert f"cannot use the config.json of {tmp_path}: " in capfd.readouterr().err


def test_of_a_model_on_the_hub_only_the_config_is_fetched(doctor, url, folder, monkeypatch):
    fetched, cached = [], folder({"model_type": "toy"})

    def download(name, file, revision):
        fetched.append((name, file, revision))
        return cached / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    result = doctor(url(StandIn()), "--checkpoint=some/toy", "--revision=v2")
    assert "config matches" in result.found("ok")
    assert fetched == [("some/toy", "config.json", "v2")]


def test_the_cpp_command_hands_urls_over_and_describes_both_forms(url):
    def output_of(*words):
        command = ["weightcast", "doctor", *words]
        return subprocess.check_output(command, env=environment(), text=True, timeout=100)

    assert "0 failed" in output_of(url(StandIn()))
    described = output_of("--help")
    assert "under mpirun" in described
    assert "weightcast doctor http://" in described
