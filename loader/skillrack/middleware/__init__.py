"""Middleware that ships with skillrack. Put it first, so that it sees what later middleware refuses."""

from skillrack.middleware.audit import AuditLog
from skillrack.middleware.tracing import OpenTelemetry

__all__ = ["AuditLog", "OpenTelemetry"]
