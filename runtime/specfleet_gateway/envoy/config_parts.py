"""The forms that recur throughout Envoy's configuration."""

from typing import Any

EnvoyConfig = dict[str, Any]


def typed(type_name: str, **fields: Any) -> EnvoyConfig:
    return {"@type": f"type.googleapis.com/envoy.{type_name}", **fields}


def extension(type_name: str, **fields: Any) -> EnvoyConfig:
    return {"name": type_name.rpartition(".")[2], "typed_config": typed(f"extensions.{type_name}", **fields)}


def set_header(name: str, value: str) -> EnvoyConfig:
    return {"header": {"key": name, "value": value}, "append_action": "OVERWRITE_IF_EXISTS_OR_ADD"}
