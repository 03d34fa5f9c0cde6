"""From what the user typed to files of plain rows, whose lines can be read in any order."""
