"""Reads and checks the bodies of requests."""

import json
from dataclasses import dataclass
from typing import Any

from .languages import language_named
from .protocol import Cell
from .refusal import Refusal

Fields = dict[str, Any]


@dataclass(frozen=True)
class Execution:
    cell: Cell
    language: str | None
    context: str | None
    # The rest is the daemon's addition to the SDKs' request.
    sandbox_variables: dict[str, str] | None
    may_create_context: bool
    restart: bool


def read_fields(body: bytes) -> Fields:
    try:
        fields = json.loads(body or b"{}")
    except (ValueError, RecursionError) as error:
        raise Refusal(f"the body is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise Refusal("the body must be a JSON object")
    return fields


def text(fields: Fields, name: str) -> str | None:
    value = fields.get(name)
    if not isinstance(value, str | None):
        raise Refusal(f"`{name}` must be a string")
    if value and "\0" in value:
        raise Refusal(f"`{name}` has a NUL character")
    return value


def language(fields: Fields) -> str | None:
    name = text(fields, "language")
    return language_named(name) if name else None


def variables(fields: Fields, name: str) -> dict[str, str] | None:
    given = fields.get(name)
    if given is None:
        return None
    if not isinstance(given, dict):
        raise Refusal(f"`{name}` must be an object")
    for variable, value in given.items():
        if not variable or "=" in variable or "\0" in variable:
            raise Refusal(f"{variable[:64]!r} cannot be the name of a variable")
        if not isinstance(value, str) or "\0" in value:
            raise Refusal(f"the variable {variable[:64]!r} must be a string with no NUL character")
    return given


def execution(fields: Fields) -> Execution:
    code = text(fields, "code")
    if code is None:
        raise Refusal("the request has no `code`")
    return Execution(
        cell=Cell(code, variables(fields, "env_vars") or {}),
        language=language(fields),
        context=text(fields, "context_id"),
        sandbox_variables=variables(fields, "sandbox_env_vars"),
        may_create_context=fields.get("may_create_context") is True,
        restart=fields.get("restart") is True,
    )
