"""Recording and merging: observation → buffer → state → exchange → report."""
