import configparser

from specfleet_sandbox import pip_settings


def test_the_environment_wins_and_only_sources_are_forwarded():
    listing = "\n".join(
        [
            ":env:.index-url='https://env.example/simple'",
            "global.index-url='https://file.example/simple'",
            "global.find-links='\\n/a\\n/b'",
            "global.require-virtualenv='true'",
            "install.user='true'",
        ]
    )
    assert pip_settings.parse(listing) == {"index-url": "https://env.example/simple", "find-links": "\n/a\n/b"}


def test_local_files_are_mounted_where_the_settings_then_point(tmp_path):
    for folder in ("mirror/simple", "wheels"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "ca.pem").touch()
    settings = {
        "extra-index-url": f"file://{tmp_path}/mirror/simple https://user:p%40ss@index.example/simple",
        "find-links": f"{tmp_path}/wheels {tmp_path}/missing",
        "cert": f"{tmp_path}/ca.pem",
        "timeout": "60",
    }
    mounts = pip_settings.volumes(settings, tmp_path / "pip.conf")

    assert mounts == [
        f"{tmp_path}/pip.conf:/etc/pip.conf:ro",
        *(f"{tmp_path}/{name}:/host{tmp_path}/{name}:ro" for name in ("ca.pem", "mirror", "wheels")),
    ]
    written = configparser.RawConfigParser()
    written.read(tmp_path / "pip.conf")
    assert dict(written["global"]) == {
        "extra-index-url": f"file:///host{tmp_path}/mirror/simple https://user:p%40ss@index.example/simple",
        "find-links": f"file:///host{tmp_path}/wheels file:///host{tmp_path}/missing",
        "cert": f"/host{tmp_path}/ca.pem",
        "timeout": "60",
    }
