"""Full-size measurements, which are not part of the tests."""
