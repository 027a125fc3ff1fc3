import pytest

from pipeline.cluster.serve import KEY_VARIABLE, ServeSettings


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "example.invalid", "0"])
def test_listening_beyond_loopback_needs_a_key_or_a_flag(codemill, monkeypatch, tmp_path, host):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    flags = ["serve", "--host", host, "--model", tmp_path]  # No model: nothing can start.
    status, _, messages = codemill(*flags)
    assert status == 2 and "--allow-unauthenticated" in messages
    assert "no config.json" in codemill(*flags, "--allow-unauthenticated")[2]
    monkeypatch.setenv(KEY_VARIABLE, "sesame")
    assert "no config.json" in codemill(*flags)[2]


@pytest.mark.parametrize("host", ["127.0.0.2", "::1", "localhost"])
def test_loopback_needs_neither(host):
    assert ServeSettings(host=host).api_key is None


@pytest.mark.parametrize("key", ["", "open sesame", "sésame"])
def test_a_key_that_no_client_could_send_is_refused_and_not_shown(codemill, tmp_path, key):
    (tmp_path / "key").write_text(key, encoding="utf-8")
    status, _, messages = codemill("serve", "--api-key-file", tmp_path / "key", "--model", tmp_path)
    assert status == 2 and "must be ASCII" in messages and "same" not in messages
