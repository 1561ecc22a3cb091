"""The live view of every cache: from the bus, through the observer, to browsers."""
