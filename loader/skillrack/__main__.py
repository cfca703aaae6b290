"""`python -m skillrack`."""

from skillrack.cli import main

main()
