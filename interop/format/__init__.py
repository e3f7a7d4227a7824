"""The frozen data directory: how it was made, and the test that opens it."""
