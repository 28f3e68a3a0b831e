"""One call to the dispatcher at a time, which is made again until it is answered."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from dataservice.client.read.core.commands import Call, Command
from dataservice.client.read.core.job_client import JobClient
from dataservice.errors import DataServiceError, InvalidArgument

_RETRY_SECONDS = 0.05

Response = TypeVar("Response")


class PendingCall(Generic[Response]):
    def __init__(self, client: JobClient, method: str, response_type: type[Response]) -> None:
        self._client = client
        self._method = method
        self._response_type = response_type
        self._answer: Response | DataServiceError | None = None
        self._retry_at = 0.0
        self.is_under_way = False

    def on_answer(self, answer: Response | DataServiceError) -> None:
        """Only stores the answer, so any thread may call it."""
        self._answer = answer

    def poll(self, now: float, request: Callable[[], Any], commands: list[Command]) -> Response | None:
        """Returns the response if it has come. Otherwise it makes the call, unless that is under way."""
        answer = self._answer
        if answer is None:
            if not self.is_under_way and self._client.id and now >= self._retry_at:
                self.is_under_way = True
                commands.append(Call(self._method, request(), self._response_type, self))
            return None
        self._answer = None
        self.is_under_way = False
        if isinstance(answer, InvalidArgument):
            raise answer
        if isinstance(answer, DataServiceError):
            self.pause(now)
            return None
        return answer

    def pause(self, now: float) -> None:
        self._retry_at = now + _RETRY_SECONDS
