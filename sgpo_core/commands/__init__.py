"""One module for each command: `add_arguments`, `main`, what it does, and how its result is shown."""
