"""Engine-independent values and mathematics. Read `textbook` first."""
