"""The origins whose web pages may call a server or a gateway."""

ANY_ORIGIN = "*"
# It is an origin as a browser sends it: in lower case, and with no path. The scheme may be an app's or an extension's.
ORIGIN_PATTERN = r"^(\*|[a-z][-+.a-z0-9]*://([-._a-z0-9]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?)$"

_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def without_default_port(origin: str) -> str:
    """A browser leaves that port out."""
    scheme = origin.partition(":")[0]
    return origin.removesuffix(_DEFAULT_PORTS.get(scheme, ""))
