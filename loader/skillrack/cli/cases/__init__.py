"""`skillrack test`: reading cases, judging results, and reporting."""
