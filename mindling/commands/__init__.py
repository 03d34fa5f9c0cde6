"""One module for each `mindling` command. Each imports torch only once it runs, so `--help` is quick."""
