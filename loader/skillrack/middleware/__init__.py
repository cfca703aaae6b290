"""The middleware that comes with skillrack. Put it first in the list, so that it sees what later middleware refuses."""

from skillrack.middleware.audit import AuditLog
from skillrack.middleware.rate_limit import RateLimit
from skillrack.middleware.tracing import OpenTelemetry

__all__ = ["AuditLog", "OpenTelemetry", "RateLimit"]
