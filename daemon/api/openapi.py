"""The OpenAPI document, generated from the routes and their request models."""

import re
from functools import cache
from importlib.metadata import version
from typing import Any

from aiohttp import web
from pydantic.json_schema import models_json_schema

from .route import Route
from .routes import ROUTES
from .wire import json_response

_PARAMETER = re.compile(r"\{(\w+)[^}]*\}")
_JSON_OBJECT = {"application/json": {"schema": {"type": "object"}}}


async def openapi(request: web.Request) -> web.Response:
    return json_response(_document())


@cache
def _document() -> dict[str, Any]:
    references, definitions = models_json_schema(
        [(model, "validation") for route in ROUTES if (model := route.body or route.form)],
        ref_template="#/components/schemas/{model}",
    )
    paths: dict[str, dict[str, Any]] = {}
    for route in ROUTES:
        operation = _operation(route)
        if model := route.body or route.form:
            media_type = "multipart/form-data" if route.form else "application/json"
            content = {media_type: {"schema": references[model, "validation"]}}
            operation["requestBody"] = {"required": True, "content": content}
        paths.setdefault(_PARAMETER.sub(r"{\1}", route.path), {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "mlxd", "version": version("mlxd")},
        "paths": paths,
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {
                "bearer": {"type": "http", "scheme": "bearer"},
                "key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
        },
        "security": [{}, {"bearer": []}, {"key": []}],
    }


def _operation(route: Route) -> dict[str, Any]:
    stream = {route.stream_type: {}} if route.stream_type else {}
    return {
        "summary": route.summary,
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in _PARAMETER.findall(route.path)
        ],
        "responses": {
            "200": {"description": "The reply", "content": _JSON_OBJECT | stream},
            "default": {
                "description": "An error, in the shape of the route's dialect",
                "content": _JSON_OBJECT,
            },
        },
    }
