"""Translation with a transformer: `corpus` prepares the text and `task` trains on it."""
