"""Turns a client's JSON schema into a grammar rule.

llguidance has a compiler for schemas, but it fixes the order of properties, so a model that skips an optional one can
never come back to it. Objects and arrays are therefore compiled here, and the library's compiler gets only scalars.
"""

from specfleet_runtime.server.outputs.tools.xml_parameters import JsonSchema
from specfleet_runtime.server.structured_output.json_schema.document import SchemaDocument
from specfleet_runtime.server.structured_output.json_schema.one_of import check_one_of
from specfleet_runtime.server.structured_output.json_schema.shapes import ValueGraph
from specfleet_runtime.server.structured_output.json_schema.writer import LarkWriter


def compile_json_schema(
    schema: JsonSchema, *, strict: bool, at: tuple[str, ...] = (), writer: LarkWriter | None = None
) -> str:
    """Returns a Lark expression for the JSON that meets a schema, or its subschema `at` a path of keys.

    A keyword that cannot be enforced raises `SchemaError` if the schema is strict, and is ignored otherwise.
    """
    document = SchemaDocument(schema, strict)
    graph = ValueGraph(document, document.child(document.root, *at) if at else document.root)
    if strict:
        check_one_of(graph)
    return (writer or LarkWriter()).write(graph.root)
