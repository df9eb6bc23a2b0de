"""Full-size measurements, which are no part of the tests."""
