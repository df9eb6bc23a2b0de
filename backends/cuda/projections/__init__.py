"""Linear layers on one row, with the steps around them that the GEMV kernel takes too."""
