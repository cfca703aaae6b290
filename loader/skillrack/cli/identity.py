"""The options that say how the HTTP gateway recognizes its callers."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from skillrack.cli.status import UsageError

if TYPE_CHECKING:
    from skillrack.serve.guard import Authenticate

TOKEN_VARIABLE = "SKILLRACK_TOKEN"


@dataclass(frozen=True)
class IdentityOptions:
    """The options of `serve --http` that name an OIDC issuer."""

    oidc_issuer: Annotated[
        str | None, typer.Option("--oidc-issuer", metavar="URL", help="Accept this issuer's JWTs, and no other token.")
    ] = None
    oidc_audience: Annotated[
        str | None, typer.Option("--oidc-audience", metavar="AUD", help="Their audience: usually the address of /mcp.")
    ] = None
    oidc_scope: Annotated[
        list[str] | None, typer.Option("--oidc-scope", metavar="NAME", help="A scope that they need. Repeatable.")
    ] = None
    roles_claim: Annotated[
        str | None, typer.Option("--roles-claim", metavar="NAME", help="The claim with the roles. Default: roles")
    ] = None

    def authenticator(self) -> tuple["Authenticate", str | None]:
        """Return the `authenticate` function, and its token if that had to be made up. Raises UsageError."""
        if self == IdentityOptions():
            import secrets

            from skillrack.serve import bearer

            given = os.environ.get(TOKEN_VARIABLE, "").strip()
            token = given or secrets.token_urlsafe(32)
            return bearer(token), None if given else token
        if self.oidc_issuer is None or self.oidc_audience is None:
            raise UsageError("An issuer's tokens cannot be checked.", "Give both --oidc-issuer and --oidc-audience.")
        from skillrack.serve import oidc

        try:
            claim = self.roles_claim or "roles"
            return oidc(self.oidc_issuer, self.oidc_audience, claim, scopes=self.oidc_scope or ()), None
        except ValueError as error:
            raise UsageError(str(error)) from None
