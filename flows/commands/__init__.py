"""One module for each group of commands, with `run(arguments)` and `show(result, console)`."""
