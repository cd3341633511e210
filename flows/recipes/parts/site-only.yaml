# For a command that needs the site's settings, and was given no recipe.
extends: [../demo.yaml, site]
phases: []
