"""Being here, this puts the folder's helpers, such as ranks.py, on every test's path."""

import os
import secrets

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
# Without it, jobs would read or make a file in the home folder.
os.environ.setdefault("WEIGHTCAST_SECRET", secrets.token_hex())
