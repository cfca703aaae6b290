"""Limits on input that several modules share. Each is far above real use, and exceeding one fails only that item."""

KIB = 1024
MIB = 1024 * KIB

SKILL_BYTES = 2 * MIB
FRONTMATTER_BYTES = 64 * KIB
FRONTMATTER_DEPTH = 20
BUNDLED_FILE_BYTES = 10 * MIB
FOLDER_DEPTH = 20
FOLDERS_PER_ROOT = 200_000

RENDER_SECONDS = 2
RENDER_BYTES = 4 * MIB
RENDER_MEMORY = 256 * MIB

VALIDATION_SECONDS = 5
VALIDATION_MEMORY = 1024 * MIB

CONFIG_BYTES = 16 * MIB

MESSAGE_BYTES = 64 * MIB
UNSENT_BYTES = 64 * MIB
# The schema validator recurses on the native stack, so very deep data would crash the process.
DATA_DEPTH = 100

SERVER_TOOLS = 20_000
SERVER_PAGES = 1_000
DEFINITION_BYTES = 1 * MIB

SANDBOX_SECONDS = 120
# For all of a sandbox's processes and temporary files together. Enough for pandas or a browser.
SANDBOX_MEMORY = 2048 * MIB
# A smaller limit is refused, because its author must have meant another unit than bytes.
MIN_SANDBOX_MEMORY = 1 * MIB

DEFAULT_TIMEOUT_SECONDS = 60.0
# Progress restarts a call's timeout, but cannot keep the call alive for longer than this.
MAX_CALL_SECONDS = 3600.0

# The secret that replicas share encrypts approvals and logins, so it must be too long to guess.
_MIN_SHARED_SECRET_CHARS = 32


def format_size(count: int) -> str:
    """A limit in bytes, as messages write it."""
    return f"{count // MIB} MiB" if count >= MIB else f"{count // KIB} KiB"


def secret_problem(secret: str) -> str | None:
    """Return a sentence that says why replicas cannot use this as their shared secret, if they cannot."""
    if len(secret) >= _MIN_SHARED_SECRET_CHARS:
        return None
    return f"The secret needs {_MIN_SHARED_SECRET_CHARS} characters or more, as from `openssl rand -hex 32`."
