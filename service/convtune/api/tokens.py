"""The service's tokens, and what each one allows."""

import hmac
from typing import Literal

from pydantic import SecretStr

from convkernels.errors import ConvtuneError
from convtune.settings import Settings, is_loopback

Right = Literal["read", "write"]


def session_of(token: bytes) -> str:
    """What a browser's cookie holds. Cookies go to every port of a host, so never the token."""
    return hmac.new(token, b"convtune session", "sha256").hexdigest()


class Tokens:
    def __init__(self, settings: Settings) -> None:
        if not (settings.token or is_loopback(settings.host)):
            raise ConvtuneError(f"set CONVTUNE_TOKEN: other machines can reach {settings.host}")
        given: dict[Right, SecretStr | None] = {
            "write": settings.token,
            "read": settings.read_token,
        }
        self._tokens = [
            (secret.get_secret_value().strip().encode(), right)
            for right, secret in given.items()
            if secret
        ]
        if not all(token for token, _ in self._tokens):
            raise ConvtuneError("a token cannot be blank")
        self._sessions = [(session_of(token).encode(), right) for token, right in self._tokens]
        self.required = bool(self._tokens)

    def right_of(self, secret: bytes, *, session: bool = False) -> Right | None:
        for known, right in self._sessions if session else self._tokens:
            if hmac.compare_digest(secret, known):
                return right
        return None
