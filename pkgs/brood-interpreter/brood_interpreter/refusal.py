"""The error for a request that is not carried out."""

from http import HTTPStatus


class Refusal(Exception):
    def __init__(self, message: str, status: HTTPStatus = HTTPStatus.BAD_REQUEST) -> None:
        super().__init__(message)
        self.status = status
