"""Self-signed certificates, laid out as a kubernetes.io/tls Secret is."""

import subprocess


def issue(folder, name="IP:127.0.0.1"):
    folder.mkdir()
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout tls.key -out tls.crt"
    subject = ["-subj", f"/CN={folder.name}", "-addext", f"subjectAltName={name}"]
    subprocess.run([*command.split(), *subject], cwd=folder, check=True, capture_output=True)
    return folder


def mount(secret, folder):
    """As the kubelet does: by replacing a link to the folder."""
    secret.with_suffix(".new").symlink_to(folder)
    secret.with_suffix(".new").replace(secret)
