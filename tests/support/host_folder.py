"""Lets a pod in the sandbox read models that a test has written."""


def mounted(folder, path, **container):
    """The spec of a pod template. Pods are not root, so the files are opened to all."""
    for each in (folder, *folder.rglob("*")):
        each.chmod(0o755)
    runtime = {"name": "runtime", "volumeMounts": [{"name": "models", "mountPath": path}], **container}
    return {"volumes": [{"name": "models", "hostPath": {"path": str(folder)}}], "containers": [runtime]}
