"""State that replicas must share: approvals that are still valid, rate limits and large results."""
