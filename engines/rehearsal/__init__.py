"""`reprise rehearse`: a recipe made small enough for this machine, with a tiny random model in place of its own."""
