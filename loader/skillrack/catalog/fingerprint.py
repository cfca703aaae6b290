"""What an approval of a tool depends on.

Hosts and frameworks store these hashes, so a change to the hashed data invalidates every saved approval.
"""

from hashlib import sha256
from typing import Any

from skillrack.types import jsondata
from skillrack.types.binding import ToolBinding
from skillrack.types.context import Context


def fingerprint(binding: ToolBinding) -> str:
    """A hash of the tool's identity and definition, equal in every process."""
    return jsondata.digest([binding.identity, _definition(binding)])


def call_digest(binding: ToolBinding, arguments: dict[str, Any], context: Context) -> str:
    """A hash of all that the fingerprint covers, the arguments, the user and the tenant."""
    user = None if context.user_id is None else str(context.user_id)
    tenant = [] if context.tenant is None else [str(context.tenant)]
    return jsondata.digest([binding.identity, _definition(binding), arguments, user, *tenant])


def _definition(binding: ToolBinding) -> list[Any]:
    tool = binding.tool
    definition = [tool.description, tool.input_schema, tool.output_schema, tool.version, tool.annotations]
    return definition if binding.content is None else [*definition, sha256(bytes(binding.content)).hexdigest()]
