"""Configures what the front listener does with a client's request id and origin."""

from collections.abc import Sequence

from specfleet_gateway.envoy.access_log import REQUEST_KEY_HEADER, ROUTE_HEADER
from specfleet_gateway.envoy.config_parts import EnvoyConfig, extension, set_header, typed
from specfleet_protocol import cors
from specfleet_protocol.request_id import MAX_REQUEST_ID_LENGTH, REQUEST_ID_HEADER, REQUEST_ID_PATTERN


def request_id_fields() -> EnvoyConfig:
    """A client's id is kept if it is well formed. Otherwise it is emptied, and Envoy then makes one."""
    sent_id = f"request.headers['{REQUEST_ID_HEADER}']"
    conditions = [
        f"'{REQUEST_ID_HEADER}' in request.headers",
        f"size({sent_id}) <= {MAX_REQUEST_ID_LENGTH}",
        f"{sent_id}.matches('^{REQUEST_ID_PATTERN}$')",
    ]
    is_valid = " && ".join(conditions)
    mutations = [
        {"append": set_header(REQUEST_ID_HEADER, f"%CEL({is_valid} ? {sent_id} : '')%") | {"keep_empty_value": True}},
        {"append": set_header(REQUEST_KEY_HEADER, "%UNIQUE_ID%")},
    ]
    # By default Envoy writes its tracing decision into one digit of any id that is as long as a UUID.
    uuids = typed("extensions.request_id.uuid.v3.UuidRequestIdConfig", pack_trace_reason=False)
    return {
        "request_id_extension": {"typed_config": uuids},
        "early_header_mutation_extensions": [
            extension("http.early_header_mutation.header_mutation.v3.HeaderMutation", mutations=mutations)
        ],
        "preserve_external_request_id": True,
        "always_set_request_id_in_response": True,
    }


def cors_policy(allowed_origins: Sequence[str]) -> EnvoyConfig:
    """Envoy answers a preflight itself, so that needs no key. It too takes the origin * to mean any."""
    return typed(
        "extensions.filters.http.cors.v3.CorsPolicy",
        allow_origin_string_match=[{"exact": origin} for origin in allowed_origins],
        allow_methods=cors.ALLOWED_METHODS,
        allow_headers="*",  # Envoy then allows by name the headers that a preflight asks for.
        expose_headers=f"{cors.EXPOSED_HEADERS}, {ROUTE_HEADER}",
        max_age=cors.PREFLIGHT_MAX_AGE,
    )
