"""Data sets: reading users' files and turning their rows into token ids."""
