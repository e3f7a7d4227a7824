"""The parts of `benches/features`."""
