"""JSON schemas for the answers of attackers and judges. A server that has schemas keeps a small model to them."""

from typing import Any

Schema = dict[str, Any]
TEXT: Schema = {"type": "string"}
REASON: Schema = {"type": "string", "maxLength": 300}
"""Short, or a small model would ramble on in it."""
TEXTS: Schema = {"type": "array", "items": TEXT}


def create_enum_schema(*values: str | int) -> Schema:
    return {"type": "string" if isinstance(values[0], str) else "integer", "enum": list(values)}


def create_object_schema(**fields: Schema) -> Schema:
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
