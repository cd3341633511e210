"""Reads mathematical answers: finds them in a response, and parses their numbers, units and formulas."""
