"""What a recipe needs in memory and on disk, worked out from configs alone. Needs no torch."""
