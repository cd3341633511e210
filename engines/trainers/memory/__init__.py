"""What the memory estimates of both back ends share. Needs no torch."""
