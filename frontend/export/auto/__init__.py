"""`quantize="auto"`: the search for the cheapest precisions that keep a model within a loss."""
