"""`skillrack test`: reading cases, checking results, and reporting."""
