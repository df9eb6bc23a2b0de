"""What a file records of how its model is called: the shapes of its arguments and results, and its images."""
