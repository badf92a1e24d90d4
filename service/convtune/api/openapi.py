"""OpenAPI for routes that read their own query and body.

They do so to take every spelling of a problem, and to stop reading at a limit.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from convkernels.problem import Problem
from convtune.api.errors import PROBLEM_JSON
from convtune.schemas.requests import NewBan, NewPin, RunRequest
from convtune.schemas.responses import Error

Schema = dict[str, Any]

EXAMPLE = {"input": [8, 16, 28, 28], "filter": [32, 16, 3, 3], "padding": 1}
BINARY: Schema = {"schema": {"type": "string", "format": "binary"}}
FILE_BODY: Schema = {"application/octet-stream": BINARY}

_REFERENCE = "#/components/schemas/{model}"
_BODY_MODELS = (Problem, RunRequest, NewPin, NewBan, Error)
_TEXT_EXAMPLES = {"input": "8,16,28,28", "filter": "32,16,3,3"}


def reference(model: type[BaseModel]) -> Schema:
    return {"$ref": _REFERENCE.format(model=model.__name__)}


def json_body(schema: Schema, example: object) -> Schema:
    return {"application/json": {"schema": schema, "example": example}}


def _listing(name: str) -> Schema:
    items = {"type": "array", "items": {"anyOf": [reference(Problem), {"type": "string"}]}}
    return {"type": "object", "title": name, "properties": {name: items}, "required": [name]}


PROBLEMS_BODY = json_body(
    {"anyOf": [reference(Problem), _listing("problems"), _listing("layers")]}, EXAMPLE
)


def takes(*query: type[BaseModel], body: Schema | None = None) -> Schema:
    """A route's `openapi_extra`. A problem's example goes in the body, or else in the query."""
    examples = {} if body else _TEXT_EXAMPLES
    parameters = [item for model in query for item in _parameters(model, examples)]
    described: Schema = {"parameters": parameters}
    return described | ({"requestBody": {"required": True, "content": body}} if body else {})


def _parameters(model: type[BaseModel], examples: Mapping[str, str]) -> Iterator[Schema]:
    fields = model.model_json_schema()["properties"]
    if model is Problem:
        fields["key"] = {"description": "a problem's key, in place of its fields"}
    for name, field in fields.items():
        options = [option for option in field.get("anyOf", [field]) if option.get("type") != "null"]
        plain = len(options) == 1 and options[0].get("type") in _SCALARS
        schema = _without(options[0], ("default", "title")) if plain else {"type": "string"}
        yield {
            "name": name,
            "in": "query",
            "description": field.get("description", ""),
            "schema": schema,
            **({"example": examples[name]} if name in examples else {}),
        }


_SCALARS = ("string", "integer", "number", "boolean")


def _without(schema: Mapping[str, Any], names: Collection[str]) -> Schema:
    return {name: value for name, value in schema.items() if name not in names}


def install(app: FastAPI) -> None:
    generate = app.openapi

    def complete() -> Schema:
        if app.openapi_schema:
            return app.openapi_schema
        described = generate()
        _, bodies = models_json_schema(
            [(model, "validation") for model in _BODY_MODELS], ref_template=_REFERENCE
        )
        answers = _without(
            described["components"]["schemas"], ("HTTPValidationError", "ValidationError")
        )
        described["components"] = {
            "schemas": answers | bodies["$defs"],
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        }
        described["security"] = [{"token": []}, {}]
        failure = {"description": "Error", "content": {PROBLEM_JSON: {"schema": reference(Error)}}}
        for path in described["paths"].values():
            for call in path.values():
                call["responses"] = _without(call["responses"], ["422"]) | {"default": failure}
        return described

    app.openapi = complete  # type: ignore[method-assign]
