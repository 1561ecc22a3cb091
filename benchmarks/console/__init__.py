"""The console's pages under a large history and a large tree."""
