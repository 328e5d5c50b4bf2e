"""Being here, this puts the folder's helpers, such as ranks.py, on every test's path."""

import os

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
