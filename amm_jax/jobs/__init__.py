"""One file for each command. Each is an outline that calls the stages in order."""
