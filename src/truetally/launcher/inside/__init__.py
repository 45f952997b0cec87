"""The launcher's part in the script's own processes. `patches.py` tells a `Rank` what happens."""
