"""Turns what IPython displays into the SDKs' results."""

import base64
import datetime
import json
from typing import Any

import numpy
import pandas

from ..protocol import Event

FIELDS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
}
# A larger table or list is given only in its other forms, so that naming one stays quick.
MAX_DATA_VALUES = 100_000
MAX_JSON_BYTES = 4 << 20


def result_event(forms: dict[str, Any], is_main: bool) -> Event:
    """`forms` has the value by media type."""
    event: Event = {"type": "result", "is_main_result": is_main}
    for media_type, form in forms.items():
        if media_type in FIELDS:
            event[FIELDS[media_type]] = form
        else:
            event.setdefault("extra", {})[media_type] = form
    return event


def plain_forms(value: object) -> Event:
    """The forms that the SDKs expect of a cell's value, beyond those that IPython gives it."""
    if type(value) is str:
        return {"text": value}
    if isinstance(value, list | dict):
        return as_json("json", value)
    if isinstance(value, pandas.DataFrame) and value.size <= MAX_DATA_VALUES:
        columns = {str(name): column.tolist() for name, column in value.items()}
        # Of two columns with one name, an object could hold only one.
        return as_json("data", columns) if len(columns) == len(value.columns) else {}
    return {}


def as_json(field: str, value: object) -> Event:
    """Gives nothing for a value that JSON cannot hold."""
    try:
        text = json.dumps(value, default=to_json)
    except (TypeError, ValueError, RecursionError):
        return {}
    return {field: json.loads(text)} if len(text) <= MAX_JSON_BYTES else {}


def to_json(value: object) -> object:
    if value is pandas.NaT or value is pandas.NA:
        return None
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, numpy.ndarray | numpy.generic) and value.size <= MAX_DATA_VALUES:
        return value.tolist()
    raise TypeError(f"JSON has no {type(value).__name__}")


def to_plain(value: object) -> object:
    """For whatever else is in an event. Images arrive as bytes, and the SDKs take them in base64."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    try:
        return to_json(value)
    except TypeError:
        return repr(value)
