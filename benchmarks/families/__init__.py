"""One shrunken model of each family, with random weights, for the docs' table and the tests."""
