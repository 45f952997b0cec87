"""A masked language model: `corpus` prepares and masks the text, and `task` trains on it."""
