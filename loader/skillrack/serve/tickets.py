"""Ties an approval to the question that we asked, while the client holds the state between two requests.

A ticket is sealed: a client can neither make one from a digest nor read the digest, which covers fixed arguments.
"""

import json
import secrets
import time
from collections import OrderedDict

from mcp.server.request_state import AESGCMRequestStateCodec, InvalidRequestState

from skillrack.serve.questions import ANSWER_SECONDS

SHORTEST_SECRET = 32


class Tickets:
    def __init__(self, secret: str | None) -> None:
        """Replicas that share `secret` honour one another's tickets."""
        if secret is not None and len(secret) < SHORTEST_SECRET:
            raise ValueError(f"The secret has fewer than {SHORTEST_SECRET} characters. Use `openssl rand -hex 32`.")
        self._codec = AESGCMRequestStateCodec([secret or secrets.token_bytes(SHORTEST_SECRET)])
        self._spent: OrderedDict[str, float] = OrderedDict()

    def issue(self, digest: str) -> str:
        return self._codec.seal(json.dumps([digest, secrets.token_hex(12), time.time() + ANSWER_SECONDS]).encode())

    def redeem(self, ticket: str) -> str | None:
        """The digest that was asked about. None for a ticket that is not ours, is too old or has been used."""
        try:
            digest, serial, expiry = json.loads(self._codec.unseal(ticket))
        except InvalidRequestState:
            return None
        now = time.time()
        while self._spent and next(iter(self._spent.values())) < now:
            self._spent.popitem(last=False)
        if expiry < now or serial in self._spent:
            return None
        self._spent[serial] = expiry
        return str(digest)
