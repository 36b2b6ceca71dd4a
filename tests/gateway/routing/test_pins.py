import aiohttp
import pytest

from certificates import issue, mount
from gateways import FakeUpstream, revision
from specfleet_api.routes import Routes
from specfleet_gateway.routing import pins
from specfleet_gateway.routing.routes_file import RoutesFile
from specfleet_serving.transport.pinning import fingerprint


async def test_a_replaced_certificate_expires_with_its_connections_and_announcements(tmp_path, start, monkeypatch):
    old, announced, new = (issue(tmp_path / name) for name in ("old", "announced", "new"))
    old_pod, announced_pod, new_pod = (start(FakeUpstream(tls=tls)) for tls in (old, announced, new))
    secret = tmp_path / "secret"
    mount(secret, old)
    certificate = str(secret / "tls.crt")
    (tmp_path / "routes").write_text(Routes(revisions=[revision(old_pod, certificate=certificate)]).model_dump_json())
    file = RoutesFile(tmp_path / "routes")
    file.refresh()

    async with aiohttp.ClientSession() as session:

        async def check_health(pod):
            async with session.get(f"{pod.url}/health", ssl=file.pins_by_file[certificate]) as response:
                assert response.status == 200

        mount(secret, new)
        file.refresh()
        file.pins_by_file[certificate].add(fingerprint((announced / "tls.crt").read_text()).fingerprint)
        assert not file.refresh()
        for pod in (old_pod, announced_pod, new_pod):
            await check_health(pod)

        monkeypatch.setattr(pins, "REPLACED_PIN_SECONDS", 0)
        assert file.refresh()  # The gateway then gives the new pins to its pods, and to Envoy.
        assert not file.refresh()
        await check_health(new_pod)
        for pod in (old_pod, announced_pod):
            with pytest.raises(aiohttp.ServerFingerprintMismatch):
                await check_health(pod)
