import hashlib

from typer.testing import CliRunner

from specfleet_cli.main import app


def test_it_takes_keys_as_a_secret_lists_them_and_refuses_none():
    digests = [hashlib.sha256(key).digest() for key in (b"a", b"b", b"c")]
    expected = [hashlib.pbkdf2_hmac("sha256", digest, b"specfleet", 4096, 4).hex() for digest in digests]
    assert CliRunner().invoke(app, ["fingerprint"], input="a, b\nc\n").output.split() == expected
    assert CliRunner().invoke(app, ["fingerprint"], input="\n").exit_code == 2
