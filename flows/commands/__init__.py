"""What each command does. The command line imports a module only when its command is called."""
