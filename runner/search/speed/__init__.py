"""The parts of a search that aims at the speed of the file that is shipped."""
