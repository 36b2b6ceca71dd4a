"""Fetches the cluster's programs into the sandbox's folder. Nothing is installed on the host."""

import asyncio
import os
import shlex
import shutil
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path

from specfleet_sandbox.host import PROGRAMS
from specfleet_sandbox.shell import SandboxError, run

CONDA_FORGE = (
    "buildah=1.43.0",
    "cni-plugins=1.3.0",
    "coredns=1.8.4",
    "etcd=3.4.16",
    "kubernetes-client=1.34.3",
    "kubernetes-helm=4.2.0",
    "kubernetes-node=1.34.3",
    "kubernetes-server=1.34.3",
    "openssl=3",
    "runc=1.4.1",
    "skopeo=1.22.0",
)

# These are the programs that conda-forge lacks. Debian replaces a package when it patches it, so only the upstream
# version can be pinned.
DEBIAN = ("busybox-static=1:1.35.0*", "containerd=1.6.20*", "mmdebstrap=1.3.5*", "netavark=1.4.0*", "nftables=1.0.6*")
NFT_LIBRARIES = "libbsd0 libedit2 libgmp10 libjansson4 libmd0 libmnl0 libnftables1 libnftnl11 libtinfo6 libxtables12"
# Only the tests need these: Prometheus with promtool, which conda-forge's build lacks, and the Lua that Argo CD uses.
TEST_TOOLS = ("prometheus=2.42.0*", "lua5.1=5.1.5*")
REGISTRY = ("docker-registry=2.8.2*",)  # Only the tests need this, and the next.
S3_SERVER = ("seaweedfs=4.18",)
DEBIAN_RELEASE = "bookworm"
DEBIAN_MIRROR = os.environ.get("SPECFLEET_DEBIAN_MIRROR", "http://deb.debian.org/debian")

CONDA_ROOT = PROGRAMS / "conda-forge"
DEBIAN_ROOT = PROGRAMS / "debian"
DEBIAN_KEY = DEBIAN_ROOT / "release-key.asc"
DEBIAN_SOURCE = f"deb [signed-by={DEBIAN_KEY}] {DEBIAN_MIRROR} {DEBIAN_RELEASE} main"
BUSYBOX = DEBIAN_ROOT / "bin/busybox"
# This folder has only kubectl and helm, so it can come first on a user's PATH without hiding anything else.
CLIENTS = CONDA_ROOT / "clients"


def environment() -> dict[str, str]:
    """The caller's environment, with the fetched programs first on its PATH."""
    folders = [str(CONDA_ROOT / "bin"), str(DEBIAN_ROOT / "usr/bin"), os.environ["PATH"], "/usr/sbin", "/sbin"]
    return {**os.environ, "PATH": os.pathsep.join(folders)}


def fetch() -> None:
    _install_once(CONDA_ROOT, CONDA_FORGE, _install_cluster_programs)
    _install_once(DEBIAN_ROOT, DEBIAN, _install_from_debian)


def fetch_test_tools() -> Path:
    """Returns the folder that holds them."""
    return _fetch_debian_packages(PROGRAMS / "checkers", TEST_TOOLS)


def fetch_registry() -> Path:
    return _fetch_debian_packages(PROGRAMS / "registry", REGISTRY) / "docker-registry"


def fetch_s3_server() -> Path:
    root = PROGRAMS / "s3"
    _install_once(root, S3_SERVER, lambda downloads: _install_from_conda_forge(S3_SERVER, root, downloads))
    return root / "bin/weed"


def _fetch_debian_packages(root: Path, packages: tuple[str, ...]) -> Path:
    _install_once(DEBIAN_ROOT, DEBIAN, _install_from_debian)  # That folder has the archive's key.
    _install_once(root, packages, lambda downloads: _unpack_debian_packages(packages, root, downloads))
    return root / "usr/bin"


def _install_once(folder: Path, pins: tuple[str, ...], install: Callable[[Path], None]) -> None:
    """Skips a folder that has these pins. They are written last, so an interrupted download is done again."""
    stamp = folder / "pins"
    wanted = "\n".join(pins)
    if stamp.exists() and stamp.read_text() == wanted:
        return
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory(dir=PROGRAMS) as downloads:
        install(Path(downloads))
    stamp.write_text(wanted)


def _install_cluster_programs(downloads: Path) -> None:
    _install_from_conda_forge(CONDA_FORGE, CONDA_ROOT, downloads)
    CLIENTS.mkdir()
    for name in ("kubectl", "helm"):
        (CLIENTS / name).symlink_to(CONDA_ROOT / "bin" / name)


def _install_from_conda_forge(packages: tuple[str, ...], root: Path, downloads: Path) -> None:
    import rattler  # It is installed only on Linux.
    from rattler.exceptions import GatewayError, InstallerError, SolverError

    async def install() -> None:
        records = await rattler.solve(
            ["conda-forge"],
            packages,
            gateway=rattler.Gateway(cache_dir=downloads / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, root, cache_dir=downloads / "packages", show_progress=False)

    try:
        asyncio.run(install())
    except (GatewayError, InstallerError, SolverError) as error:
        raise SandboxError(f"Could not fetch the cluster's programs from conda-forge: {error}") from error


def _unpack_debian_packages(packages: tuple[str, ...], root: Path, downloads: Path) -> None:
    """Downloads with an apt state of its own, and extracts the packages without installing them."""
    (downloads / "sources.list").write_text(DEBIAN_SOURCE)
    (downloads / "lists/partial").mkdir(parents=True)
    (downloads / "empty").mkdir()
    settings = {
        "Dir::Etc::SourceList": downloads / "sources.list",
        "Dir::Etc::SourceParts": downloads / "empty",
        "Dir::State::Lists": downloads / "lists",
        "Dir::State::Status": "/dev/null",
        "Dir::Cache": downloads,
        "APT::Sandbox::User": "root",
        "APT::Update::Error-Mode": "any",
        "Acquire::Languages": "none",
    }
    # The host's proxy settings apply, but not its hooks, which would refresh the host's own caches.
    hooks = ("APT::Update::Pre-Invoke", "APT::Update::Post-Invoke", "APT::Update::Post-Invoke-Success")
    lines = [f'{name} "{value}";' for name, value in settings.items()] + [f"#clear {hook};" for hook in hooks]
    (downloads / "apt.conf").write_text("\n".join(lines) + "\n")

    apt = ["apt-get", "--config-file", str(downloads / "apt.conf")]
    run([*apt, "update"])
    run([*apt, "download", *packages], cwd=downloads)
    for package in downloads.glob("*.deb"):
        run(["dpkg-deb", "--extract", package, root])


def _install_from_debian(downloads: Path) -> None:
    shutil.copy(Path(__file__).with_name("debian-release-key.asc"), DEBIAN_KEY)
    _unpack_debian_packages((*DEBIAN, *NFT_LIBRARIES.split()), DEBIAN_ROOT, downloads)

    # nft needs Debian's own libraries, so it is run through a wrapper that points to them.
    architecture = sysconfig.get_config_var("MULTIARCH")
    libraries = shlex.quote(f"{DEBIAN_ROOT}/usr/lib/{architecture}:{DEBIAN_ROOT}/lib/{architecture}")
    nft = DEBIAN_ROOT / "usr/bin/nft"
    nft.write_text(f'#!/bin/sh\nLD_LIBRARY_PATH={libraries} exec {shlex.quote(f"{DEBIAN_ROOT}/usr/sbin/nft")} "$@"\n')
    nft.chmod(0o755)
