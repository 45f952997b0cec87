"""Files that are not lines of text: each module turns one kind into a `Log`, or into its text."""
