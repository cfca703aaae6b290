"""Stands in for a browser and the person at it: it follows the redirects of a login."""

import sys
from urllib.request import ProxyHandler, build_opener

build_opener(ProxyHandler({})).open(sys.argv[1], timeout=30).close()
