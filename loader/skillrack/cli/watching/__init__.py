"""`skillrack watch`: what changed in a registry, and a screen that shows it."""
