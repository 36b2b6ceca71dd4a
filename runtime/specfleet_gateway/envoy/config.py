"""Builds Envoy's configuration, as JSON of its v3 API.

A request passes through Envoy twice:

    client -> front listener -> router -> egress listener -> upstream
              TLS, limits                 TLS, connection pools

Envoy can neither change a request when it retries, nor go on with a response whose upstream has died. So the router
stands between the two as a server and a client. It makes each attempt, and names the attempt's cluster in a header.
"""

import ipaddress
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from specfleet_gateway.envoy.access_log import ENVOY_LOG_FORMAT
from specfleet_gateway.envoy.client_headers import cors_policy, request_id_fields
from specfleet_gateway.envoy.config_parts import EnvoyConfig, extension, set_header, typed
from specfleet_gateway.limits import MAX_REQUESTS, GatewayLimits
from specfleet_gateway.routing.upstream import Upstream
from specfleet_protocol.limits import MAX_BODY_BYTES, UPLOAD_SECONDS
from specfleet_protocol.request_id import (
    REQUEST_ID_HEADER,
    RESPONSE_ID_HEADERS,
)
from specfleet_serving.transport.connections import FIRST_REQUEST_SECONDS, IDLE_SECONDS

CLUSTER_HEADER = "x-specfleet-target"  # The egress listener sends a request to the cluster that this names.
FAILURE_HEADER = "x-specfleet-failure"  # The egress listener's own response has this, when the upstream gave none.
BUFFER_BYTES = 2**16  # Each hop holds this much of a response that its client does not read.
STREAM_WINDOW_BYTES = 2**18
# Envoy resets a stream to the router for each gRPC client that leaves. By default it takes 1,000 queued resets for a
# flood, and closes the connection, which other clients' streams share.
MAX_QUEUED_FRAMES = 4 * MAX_REQUESTS
SEND_TIMEOUT = "60s"  # A client that leaves its connection's buffer full for this long is cut off.
MIN_IDLE_TIMEOUT = "0.25s"  # Near the limit on connections, the idle ones are closed after this long.
MAX_CONNECTION_AGE = "60s"  # Clients then reconnect, so that a new replica of the gateway gets its share.
MAX_RESPONSE_SILENCE = "3600s"  # A response that is not streamed is silent until its end.
UPSTREAM_IDLE_TIMEOUT = "4s"  # uvicorn closes an idle connection at 5 s, which would race with a request.
NO_TIMEOUT = "0s"
HEAP_MONITOR = "envoy.resource_monitors.fixed_heap"
CONNECTIONS_MONITOR = "envoy.resource_monitors.global_downstream_max_connections"
# These are Envoy's response flags for no connection, a broken one, no healthy host, an open circuit breaker, and a
# cluster that is not loaded yet.
FAILURE_RESPONSE_FLAGS = ["UF", "UC", "UR", "LR", "UPE", "UH", "UO", "NC", "URX"]
LOCAL_GRPC_SERVICES = ("/grpc.health.v1.Health/", "/grpc.reflection.v1alpha.ServerReflection/", "/grpc.reflection.v1.")


def bootstrap(
    folder: Path, host: str, ports: Sequence[int], use_tls: bool, limits: GatewayLimits, allowed_origins: Sequence[str]
) -> EnvoyConfig:
    """`folder` holds the Unix sockets, and the files that Envoy watches."""
    http1: EnvoyConfig = {"http_protocol_options": {}}
    http2 = {
        "http2_protocol_options": {
            "initial_stream_window_size": BUFFER_BYTES,
            "max_outbound_frames": MAX_QUEUED_FRAMES,
            "max_outbound_control_frames": MAX_QUEUED_FRAMES,
        }
    }
    local_clusters = [
        # HTTP/1.1 gives each request a connection of its own, so that no client's resets can end another's stream.
        _cluster("router", _pipe(folder, "router"), http1, limits.max_requests),
        _cluster("router-grpc", _pipe(folder, "router-grpc"), http2, limits.max_requests),
        _cluster("services", _pipe(folder, "services"), http2, limits.max_requests),
    ]
    front_listeners = [
        _front_listener(f"front-{index}", folder, host, port, use_tls, allowed_origins)
        for index, port in enumerate(ports)
    ]
    return {
        "node": {"id": "gateway", "cluster": "specfleet"},
        "admin": {"address": _pipe(folder, "admin"), "ignore_global_conn_limit": True},
        "overload_manager": _overload_manager(limits),
        "dynamic_resources": {"cds_config": _watched_file(folder / "clusters.json")},
        "static_resources": {"listeners": [*front_listeners, _egress_listener(folder)], "clusters": local_clusters},
    }


def upstream_clusters(upstreams: Sequence[Upstream], ca_bundle: Path, connect_seconds: float) -> EnvoyConfig:
    """Each port of each upstream is a cluster, so that each has a circuit breaker of its own."""
    resources = []
    for upstream in upstreams:
        for is_grpc, port in ((False, upstream.port), (True, upstream.grpc_port)):
            if port:
                cluster = _upstream_cluster(upstream, is_grpc, port, ca_bundle)
                cluster["connect_timeout"] = f"{connect_seconds:.3f}s"
                resources.append(typed("config.cluster.v3.Cluster", **cluster))
    return {"resources": resources}


def certificate_secret(key: bytes, chain: bytes) -> EnvoyConfig:
    certificate = {
        "private_key": {"inline_string": key.decode(errors="replace")},
        "certificate_chain": {"inline_string": chain.decode(errors="replace")},
    }
    secret = typed("extensions.transport_sockets.tls.v3.Secret", name="certificate", tls_certificate=certificate)
    return {"resources": [secret]}


def _overload_manager(limits: GatewayLimits) -> EnvoyConfig:
    """As connections or memory near their limit, idle timeouts shrink, so that the longest idle are closed first.

    Envoy looks at the pressure on connections only if it has a monitor of another kind too, as it has here.
    """
    connections = extension(
        "resource_monitors.downstream_connections.v3.DownstreamConnectionsConfig",
        max_active_downstream_connections=limits.max_connections,
    )
    heap = extension("resource_monitors.fixed_heap.v3.FixedHeapConfig", max_heap_size_bytes=limits.envoy_heap_bytes)
    monitors = [connections | {"name": CONNECTIONS_MONITOR}, heap | {"name": HEAP_MONITOR}]

    thresholds = {"scaling_threshold": 0.7, "saturation_threshold": 0.9}
    timers = ("HTTP_DOWNSTREAM_CONNECTION_IDLE", "HTTP_DOWNSTREAM_STREAM_IDLE", "TRANSPORT_SOCKET_CONNECT")
    reduce_timeouts = {
        "name": "envoy.overload_actions.reduce_timeouts",
        "triggers": [{"name": monitor["name"], "scaled": thresholds} for monitor in monitors],
        "typed_config": typed(
            "config.overload.v3.ScaleTimersOverloadActionConfig",
            timer_scale_factors=[{"timer": timer, "min_timeout": MIN_IDLE_TIMEOUT} for timer in timers],
        ),
    }
    return {"refresh_interval": "0.1s", "resource_monitors": monitors, "actions": [reduce_timeouts]}


def _front_listener(
    name: str, folder: Path, host: str, port: int, use_tls: bool, allowed_origins: Sequence[str]
) -> EnvoyConfig:
    cors_filters = [extension("filters.http.cors.v3.Cors")] if allowed_origins else []
    connection_manager = _http_connection_manager(
        "front",
        _front_routes(allowed_origins),
        *cors_filters,
        use_remote_address=True,  # No client is trusted: its x-envoy headers go.
        normalize_path=True,
        request_headers_timeout=f"{FIRST_REQUEST_SECONDS}s",
        stream_idle_timeout=f"{FIRST_REQUEST_SECONDS}s",
        request_timeout=f"{UPLOAD_SECONDS}s",
        common_http_protocol_options={
            "max_connection_duration": MAX_CONNECTION_AGE,
            "idle_timeout": f"{IDLE_SECONDS}s",
        },
        http2_protocol_options={"initial_stream_window_size": STREAM_WINDOW_BYTES},
        stream_flush_timeout=SEND_TIMEOUT,
        http1_safe_max_connection_duration=True,
        http_protocol_options={"accept_http_10": True, "default_host_for_http_10": "gateway"},
        access_log=[_access_log()],
        **request_id_fields(),
    )

    filter_chain: EnvoyConfig = {"filters": [connection_manager]}
    if use_tls:
        secret = {"name": "certificate", "sds_config": _watched_file(folder / "certificate.json")}
        filter_chain["transport_socket"] = extension(
            "transport_sockets.tls.v3.DownstreamTlsContext",
            common_tls_context={"alpn_protocols": ["h2", "http/1.1"], "tls_certificate_sds_secret_configs": [secret]},
        )
        filter_chain["transport_socket_connect_timeout"] = f"{FIRST_REQUEST_SECONDS}s"

    address = _socket_address(host, port)
    address["socket_address"]["ipv4_compat"] = host == "::"  # It then takes both families, as Linux would by default.
    return {
        "name": name,
        "address": address,
        "traffic_direction": "INBOUND",
        "enable_reuse_port": False,  # Otherwise a second gateway on the port would silently take half the connections.
        "per_connection_buffer_limit_bytes": BUFFER_BYTES,
        "per_connection_buffer_high_watermark_timeout": SEND_TIMEOUT,
        "filter_chains": [filter_chain],
    }


def _access_log() -> EnvoyConfig:
    """It leaves out gRPC's health and reflection services."""
    path_is_not = {"name": ":path", "invert_match": True, "treat_missing_header_as_empty": True}
    filters = [
        {"header_filter": {"header": path_is_not | {"string_match": {"prefix": prefix}}}}
        for prefix in LOCAL_GRPC_SERVICES
    ]
    logger = extension("access_loggers.stream.v3.StdoutAccessLog", log_format={"json_format": ENVOY_LOG_FORMAT})
    return logger | {"filter": {"and_filter": {"filters": filters}}}


def _front_routes(allowed_origins: Sequence[str]) -> list[EnvoyConfig]:
    routes: list[EnvoyConfig] = [
        {"match": {"prefix": prefix, "grpc": {}}, "route": {"cluster": "services"}} for prefix in LOCAL_GRPC_SERVICES
    ]
    api_route: EnvoyConfig = {
        "match": {"prefix": "/"},
        "route": {"cluster": "router"},
        # A fallback may allow any origin, which must not open the gateway to browsers.
        "response_headers_to_remove": ["access-control-allow-origin", "access-control-allow-credentials"],
        "response_headers_to_add": [set_header(name, f"%REQ({REQUEST_ID_HEADER})%") for name in RESPONSE_ID_HEADERS],
    }
    if allowed_origins:
        api_route["typed_per_filter_config"] = {"Cors": cors_policy(allowed_origins)}
        api_route["response_headers_to_add"].append(set_header("vary", "Origin"))
    routes.append(api_route | {"match": {"prefix": "/", "grpc": {}}, "route": {"cluster": "router-grpc"}})
    routes.append(api_route)

    # A route's idle timeout replaces the listener's once the headers have arrived. That leaves the listener's as a
    # limit on the headers alone, and the overload manager can shrink it.
    for route in routes:
        route["route"]["idle_timeout"] = NO_TIMEOUT
    return routes


def _egress_listener(folder: Path) -> EnvoyConfig:
    route = {
        "match": {"prefix": "/"},
        "route": {
            "cluster_header": CLUSTER_HEADER,
            # This retry goes to another address of the same host name.
            "retry_policy": {
                "retry_on": "connect-failure,refused-stream",
                "retry_back_off": {"base_interval": "0.001s"},
                "retry_host_predicate": [extension("retry.host.previous_hosts.v3.PreviousHostsPredicate")],
            },
        },
        "request_headers_to_remove": [CLUSTER_HEADER],
        "request_body_buffer_limit": 2 * MAX_BODY_BYTES,  # Envoy cannot retry a body that outgrew its buffer.
    }
    mark_as_failure = {
        "filter": {"response_flag_filter": {"flags": FAILURE_RESPONSE_FLAGS}},
        "headers_to_add": [{"header": {"key": FAILURE_HEADER, "value": "1"}}],
    }
    connection_manager = _http_connection_manager(
        "egress",
        [route],
        extension("filters.http.grpc_web.v3.GrpcWeb"),
        stream_idle_timeout=MAX_RESPONSE_SILENCE,
        # The router learns that an upstream has died when this connection closes, which by default waits for 1 s.
        delayed_close_timeout=NO_TIMEOUT,
        local_reply_config={"mappers": [mark_as_failure]},
    )
    return {
        "name": "egress",
        "address": _pipe(folder, "egress"),
        "drain_type": "MODIFY_ONLY",
        "ignore_global_conn_limit": True,
        "bypass_overload_manager": True,
        "per_connection_buffer_limit_bytes": BUFFER_BYTES,
        "enable_reuse_port": False,
        "filter_chains": [{"filters": [connection_manager]}],
    }


def _http_connection_manager(name: str, routes: list[EnvoyConfig], *filters: EnvoyConfig, **fields: Any) -> EnvoyConfig:
    for route in routes:
        route["route"]["timeout"] = NO_TIMEOUT
    return extension(
        "filters.network.http_connection_manager.v3.HttpConnectionManager",
        stat_prefix=name,
        route_config={"virtual_hosts": [{"name": name, "domains": ["*"], "routes": routes}]},
        http_filters=[*filters, extension("filters.http.router.v3.Router", suppress_envoy_headers=True)],
        skip_xff_append=True,
        server_header_transformation="PASS_THROUGH",
        **fields,
    )


def _cluster(name: str, address: EnvoyConfig, protocol: EnvoyConfig, max_requests: int) -> EnvoyConfig:
    options = typed(
        "extensions.upstreams.http.v3.HttpProtocolOptions",
        explicit_http_config=protocol,
        common_http_protocol_options={"idle_timeout": UPSTREAM_IDLE_TIMEOUT},
    )
    thresholds = ("max_connections", "max_pending_requests", "max_requests", "max_retries")
    return {
        "name": name,
        "per_connection_buffer_limit_bytes": BUFFER_BYTES,
        "load_assignment": {
            "cluster_name": name,
            "endpoints": [{"lb_endpoints": [{"endpoint": {"address": address}}]}],
        },
        "typed_extension_protocol_options": {"envoy.extensions.upstreams.http.v3.HttpProtocolOptions": options},
        "circuit_breakers": {"thresholds": [dict.fromkeys(thresholds, max_requests)]},
    }


def _upstream_cluster(upstream: Upstream, is_grpc: bool, port: int, ca_bundle: Path) -> EnvoyConfig:
    protocol: EnvoyConfig = {"http_protocol_options": {}}
    if is_grpc:
        protocol = {"http2_protocol_options": {"initial_stream_window_size": STREAM_WINDOW_BYTES}}
    name = upstream.cluster_name(is_grpc=is_grpc)
    cluster = _cluster(name, _socket_address(upstream.host, port), protocol, MAX_REQUESTS)

    cluster["alt_stat_name"] = re.sub(r"[^\w-]", "_", upstream.route, flags=re.ASCII)
    # TCP keep-alives end a stream whose host has vanished.
    keepalive = {"keepalive_time": 10, "keepalive_interval": 5, "keepalive_probes": 3}
    cluster["upstream_connection_options"] = {"tcp_keepalive": keepalive}
    cluster["outlier_detection"] = {
        "consecutive_5xx": 5,
        "interval": "0.25s",
        "base_ejection_time": "1s",
        "max_ejection_time": "2s",
        # A client can cause five failures, so Envoy may only choose among a host name's addresses. It takes a failed
        # probe to eject a whole upstream.
        "max_ejection_percent": 50,
        "enforcing_success_rate": 0,
    }

    if not _as_ip_address(upstream.host):
        cluster |= {"type": "STRICT_DNS", "dns_lookup_family": "V4_PREFERRED", "wait_for_warm_on_init": False}
    if upstream.url.scheme == "https":
        cluster["transport_socket"] = _upstream_tls(upstream, is_grpc, ca_bundle)
    return cluster


def _upstream_tls(upstream: Upstream, is_grpc: bool, ca_bundle: Path) -> EnvoyConfig:
    ip_address = _as_ip_address(upstream.host)
    validation: EnvoyConfig
    if upstream.pins:
        validation = {"verify_certificate_hash": [digest.hex() for digest in upstream.pins.digests]}
    else:
        alt_name = {
            "san_type": "IP_ADDRESS" if ip_address else "DNS",
            "matcher": {"exact": ip_address or upstream.host},
        }
        validation = {"trusted_ca": {"filename": str(ca_bundle)}, "match_typed_subject_alt_names": [alt_name]}

    return extension(
        "transport_sockets.tls.v3.UpstreamTlsContext",
        common_tls_context={
            "validation_context": validation,
            "alpn_protocols": ["h2" if is_grpc else "http/1.1"],
            "tls_params": {"tls_maximum_protocol_version": "TLSv1_3"},
        },
        sni="" if ip_address else upstream.host,
    )


def _as_ip_address(host: str) -> str | None:
    try:
        return str(ipaddress.ip_address(host))
    except ValueError:
        return None


def _pipe(folder: Path, name: str) -> EnvoyConfig:
    return {"pipe": {"path": str(folder / name)}}


def _socket_address(host: str, port: int) -> EnvoyConfig:
    return {"socket_address": {"address": host, "port_value": port}}


def _watched_file(path: Path) -> EnvoyConfig:
    return {"path_config_source": {"path": str(path)}}
