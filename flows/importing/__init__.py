"""`reprise import`: turns a launch script of verl, slime, Relax or vime into a recipe. Start at importer.py."""
