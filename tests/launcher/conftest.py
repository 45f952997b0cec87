collect_ignore = ["scripts"]  # they are run, and have no doctests
