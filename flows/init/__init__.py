"""`reprise init`: a first recipe for the user's data and this machine's devices."""
